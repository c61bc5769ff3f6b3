"""Turns other tools' logs and traces into runs."""

# One module per tool.
MODULES = ("nccl_tests", "osu")
