"""Turns other tools' logs into runs."""
