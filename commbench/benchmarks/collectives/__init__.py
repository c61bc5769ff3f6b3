"""The collectives that move data: all-reduce, broadcast and the others."""
