"""The collectives of a user's own job: a row per kind, size and process group."""
