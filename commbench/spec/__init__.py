"""What to measure, and the records that the other packages exchange."""
