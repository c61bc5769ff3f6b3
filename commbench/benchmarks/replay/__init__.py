"""A traced job's collectives, timed alone on the ranks at hand."""
