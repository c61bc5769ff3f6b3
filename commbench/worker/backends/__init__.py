"""The libraries that carry the timed traffic, a file each. Bookkeeping always goes by Gloo."""
