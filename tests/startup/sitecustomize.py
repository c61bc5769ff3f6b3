"""For the tests' processes. Garbage collections take a quarter of the time of importing torch."""

import atexit
import gc

gc.set_threshold(200_000, 50, 100)
# Python's last collections at exit take as long again.
atexit.register(gc.freeze)
