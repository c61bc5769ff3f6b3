"""Sets a rank's CPU affinity and scheduling policy. Imports nothing that starts threads."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from commbench.core.plan import World
from commbench.core.topology import Placement


def place_rank(placement: Placement, world: World) -> None:
    """Stays within the cores that a launcher has given this rank."""
    if not world.pin:
        return
    # Under the default policy, Gloo's threads preempt each other while one holds a lock, and
    # pinning alone makes that worse. SCHED_BATCH lets each run until it blocks.
    try:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    except OSError:
        return
    cores = sorted(os.sched_getaffinity(0), key=_physical_order)
    if share := core_share(cores, placement, world.threads):
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, share)


def core_share(cores: Sequence[int], placement: Placement, threads: int) -> Sequence[int]:
    """An equal share of `cores`. None if there are too few, so that the kernel schedules freely."""
    count = len(cores) // placement.ranks_on_cores
    return cores[placement.core_index * count :][:count] if count >= threads else ()


def _physical_order(core: int) -> tuple[int, int, int]:
    """Keeps the hardware threads of a core, and the cores of a socket, with one rank."""
    topology = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
    try:
        package, physical = ((topology / n).read_text() for n in ("physical_package_id", "core_id"))
        return int(package), int(physical), core
    except (OSError, ValueError):
        return 0, 0, core


def current_placement() -> tuple[tuple[int, ...] | None, str | None]:
    """The cores and the policy that are in effect."""
    if not hasattr(os, "sched_getaffinity"):
        return None, None
    policies = ("SCHED_OTHER", "SCHED_BATCH", "SCHED_IDLE", "SCHED_FIFO", "SCHED_RR")
    names = {getattr(os, name): name for name in policies}
    return tuple(sorted(os.sched_getaffinity(0))), names.get(os.sched_getscheduler(0))
