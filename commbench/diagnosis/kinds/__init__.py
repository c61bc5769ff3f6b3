"""Each module declares kinds of finding. All modules here are loaded, so none is listed."""
