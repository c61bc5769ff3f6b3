"""Reads large files in several processes, as many as the machine's cores and memory allow."""

import contextlib
import multiprocessing
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, TypeVar

from commbench.core.errors import RunError
from commbench.core.units import MIB
from commbench.host.machine import allowed_cores
from commbench.host.memory import available_bytes

Result = TypeVar("Result")
# A login node has many cores, and many users.
MOST_WORKERS = 16
# What makes a worker worth starting. Small files are read faster than their results come back.
LEAST_BYTES, SMALL_BYTES = 4 * MIB, MIB // 8
# A trace shrinks about this much when it is compressed. Reading takes up to twice its size.
COMPRESSION, MEMORY_FACTOR = 40, 2
_task: Callable[[Path], Any]


def read_in_parallel(read: Callable[[Path], Result], paths: Sequence[Path]) -> Iterator[Result]:
    """In order. The processes are forked, since a new one would run the caller's script again."""
    sizes = list(map(_unpacked_bytes, paths))
    fitting = available_bytes() // 2 // (MEMORY_FACTOR * max(sizes, default=0) + 1)
    shares = (min(size / LEAST_BYTES, 1) for size in sizes if size > SMALL_BYTES)
    workers = min(len(allowed_cores()), MOST_WORKERS, fitting, int(sum(shares)))
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    if workers < 2 or not can_fork or not all(path.is_file() for path in paths):
        yield from map(read, paths)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _begin, (read,))
    try:
        yield from pool.map(_run, paths)
    except BrokenProcessPool:
        raise RunError("A process that read the files was killed, as for lack of memory.") from None
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _begin(read: Callable[[Path], Any]) -> None:
    global _task
    _task = read
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_DFL)


def _run(path: Path) -> Any:
    return _task(path)


def _unpacked_bytes(path: Path) -> int:
    with contextlib.suppress(OSError, ValueError):
        is_packed = path.suffix in (".gz", ".tgz", ".xz", ".bz2")
        return path.stat().st_size * (COMPRESSION if is_packed else 1)
    return 0
