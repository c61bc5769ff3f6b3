"""Pure functions from raw samples to figures."""
