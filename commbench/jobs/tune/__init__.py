"""`tune -- COMMAND`, which times bucket caps inside a user's DDP job."""
