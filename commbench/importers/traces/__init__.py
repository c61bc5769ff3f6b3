"""Turns PyTorch profiler traces into runs. Imported and live traces take the same path."""
