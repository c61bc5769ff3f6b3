"""Runs a command, and then prints its seconds and the peak bytes of its largest process.

Linux counts a parent's memory in its child's peak, so the parent must be as small as this one.
"""

import resource
import subprocess
import sys
import time

timeout_s, *command = sys.argv[1:]
started = time.monotonic()
done = subprocess.run(command, timeout=float(timeout_s))
peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(f"\n{time.monotonic() - started} {peak_bytes}")
sys.exit(done.returncode)
