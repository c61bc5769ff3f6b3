"""From requests to saved runs: here, or across the ranks of a launcher."""
