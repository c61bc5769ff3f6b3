"""Starts a user's command, follows its ranks, and stops it."""
