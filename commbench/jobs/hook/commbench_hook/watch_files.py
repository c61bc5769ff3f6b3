"""The files by which ranks and commbench talk about a hang. A rank's begin with its host and id."""

# Its rank, and where in the script it steps.
PLACE = ".place"
# Its state when it crashed or exited, and its stack at a fatal signal.
FINAL, FATAL = ".final", ".fatal"
# It is starting the profiler or saving its trace, which can take long.
BUSY = ".busy"
# Any rank creates these, and commbench removes them.
STALLED, RESUMED = "stalled", "resumed"
# A rank answers each file in this folder with its state, in a file that ends with the same name.
REQUESTS = "requests"
