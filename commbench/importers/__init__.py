"""Turns other tools' logs and traces into runs."""

# One module per format.
MODULES = ("nccl_tests", "nccl_json", "osu")
