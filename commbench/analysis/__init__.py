"""Statistics and comparisons: pure functions of the raw samples."""
