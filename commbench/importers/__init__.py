"""Turns other tools' logs and traces into results."""
