"""A job that hangs or fails: what its ranks were doing, and which of them are at fault."""
