"""How much more memory a process can take. A container or a Slurm job can have less than its host.

The hook loads this file inside the user's job, so it imports only the standard library.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

# For each version of cgroups: its line in /proc/self/cgroup, its folder, the file with its limit,
# and the key in memory.stat for what cannot be reclaimed.
_CGROUPS = (
    (r"^0::/(.*)", "/sys/fs/cgroup", "memory.max", "anon"),
    (r":memory:/(.*)", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
)


def available_bytes() -> int:
    """Where the system does not say, half of all memory."""
    found = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
    with contextlib.suppress(OSError):
        found = 1024 * _number("MemAvailable:", Path("/proc/meminfo"))
    return max(min([found, *_below_limits()]), 0)


def _below_limits() -> Iterator[int]:
    for line, root, limit, used in _CGROUPS:
        with contextlib.suppress(OSError):
            own = Path(*re.findall(line, Path("/proc/self/cgroup").read_text(), re.MULTILINE))
            for folder in (Path(root, one) for one in (own, *own.parents)):
                with contextlib.suppress(OSError, ValueError):
                    yield int((folder / limit).read_text()) - _number(used, folder / "memory.stat")


def _number(key: str, file: Path) -> int:
    return sum(map(int, re.findall(rf"^{key}\s+([0-9]+)", file.read_text(), re.MULTILINE)))
