"""What all training-step benchmarks share."""
