"""The barrier."""
