"""The records and declarations that all other packages share. Nothing here imports torch."""
