"""A training step under fully sharded data parallelism (FSDP)."""
