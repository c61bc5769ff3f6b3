"""Formats words, numbers and tables for people. Nothing here imports another package."""
