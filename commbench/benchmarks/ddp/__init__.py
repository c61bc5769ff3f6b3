"""A training step under DistributedDataParallel."""
