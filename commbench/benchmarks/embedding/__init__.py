"""A recommender's training step with sharded embedding tables."""
