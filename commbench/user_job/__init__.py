"""Runs the user's own command for `profile` and `tune`. `startup/` has the code that runs in it."""
