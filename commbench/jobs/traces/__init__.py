"""Turns PyTorch profiler traces into jobs. Imported and live traces take the same path."""
