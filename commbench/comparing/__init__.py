"""`compare`: matches two sets of results, and decides whether the new one is slower."""
