"""How much memory a rank may still take."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from commbench.worker.peers import Peers

# Leaves room for what the estimates miss.
USABLE_SHARE = 0.9


def free_bytes(peers: Peers) -> int:
    """This rank's share of what is free on its device."""
    if peers.device.type == "cuda":
        return int(USABLE_SHARE * torch.cuda.mem_get_info(peers.device)[0] / peers.seat.gpu_sharers)
    free = (
        min([psutil.virtual_memory().available, *cgroup_free_bytes()]) // peers.seat.memory_sharers
    )
    address_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_limit != resource.RLIM_INFINITY:
        free = min(free, address_limit - psutil.Process().memory_info().vms)
    return max(int(USABLE_SHARE * free), 0)


def cgroup_free_bytes(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """The room under each limit that a container or a scheduler has set."""
    lines = membership.read_text().splitlines() if membership.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers:
            top, files = root, ("memory.max", "memory.current")
        elif "memory" in controllers.split(","):
            top, files = root / "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes")
        else:
            continue
        own = Path(path.lstrip("/"))
        for folder in (top / level for level in (own, *own.parents)):
            # A level without a limit has no such file, or says "max".
            with contextlib.suppress(OSError, ValueError):
                limit, used = (int((folder / name).read_text()) for name in files)
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cache = stats.get("total_inactive_file", stats.get("inactive_file", "0"))
                yield limit - used + int(cache)


def release_freed_memory() -> None:
    """Hands back what the allocators keep for reuse, which would count as taken."""
    gc.collect()
    torch.cuda.empty_cache()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
