"""What the parallelism strategies other than DDP share."""
