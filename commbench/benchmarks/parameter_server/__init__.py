"""A training step with parameter servers."""
