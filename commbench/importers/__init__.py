"""Turns other tools' logs into runs."""

# One module per tool.
MODULES = ("nccl_tests", "osu")
