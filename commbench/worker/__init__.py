"""Runs in each rank. The only package that imports torch."""
