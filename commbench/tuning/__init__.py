"""What `tune --model` and `tune -- COMMAND` share: DDP's buckets, the search, and the verdict."""
