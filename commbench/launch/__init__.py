"""Starts and watches ranks."""
