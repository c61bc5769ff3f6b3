"""A training step under tensor, pipeline and data parallelism."""
