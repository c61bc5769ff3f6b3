"""Keeps page faults out of the traced steps of a job on CPUs.

The profiler's small records split the free blocks of glibc's heap, so every traced step takes new
memory for its tensors. Touching new memory can make a step a third slower.
"""

from __future__ import annotations

import contextlib
import ctypes
import resource
import sys
from collections.abc import Iterator

# Smaller than what malloc maps by itself, so that it comes from the heap.
_BLOCK_BYTES = 2**16
# For each step, a fraction of the process's memory. In all, at most a fraction of what is free.
STEP_SHARE, FREE_SHARE, MOST_BYTES = 0.3, 0.1, 2**30


@contextlib.contextmanager
def reserved(steps: int, spare_bytes: int) -> Iterator[None]:
    """Leaves free memory in the heap that has already been touched."""
    library = ctypes.CDLL(None)
    if not (steps and sys.platform == "linux" and hasattr(library, "malloc_trim")):
        yield
        return
    library.malloc.restype, library.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    wanted = STEP_SHARE * steps * 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    count = int(min(wanted, FREE_SHARE * spare_bytes, MOST_BYTES)) // _BLOCK_BYTES + 1
    blocks = sorted(filter(None, (library.malloc(_BLOCK_BYTES) for _ in range(count))))
    for block in blocks:
        ctypes.memset(block, 0, _BLOCK_BYTES)
    # The last block keeps the heap from shrinking.
    for block in blocks[:-1]:
        library.free(block)
    try:
        yield
    finally:
        library.free(blocks[-1] if blocks else None)
        library.malloc_trim(0)
