"""One folder per benchmark. `steps` and `strategies` hold what several of them share."""

# In the order of --help.
FOLDERS = (
    "collectives",
    "barrier",
    "pairs",
    "ddp",
    "tune",
    "fsdp",
    "three_d",
    "parameter_server",
    "embedding",
    "replay",
)
