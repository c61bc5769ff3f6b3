"""Training steps, one file a strategy."""
