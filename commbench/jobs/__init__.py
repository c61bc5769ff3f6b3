"""A user's own job: running it, reading its traces, storing it, and its figures."""
