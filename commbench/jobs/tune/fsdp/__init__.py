"""The results of `tune -- COMMAND` for a job with FSDP2."""
