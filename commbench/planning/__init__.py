"""Turns flags and suites into plans."""
