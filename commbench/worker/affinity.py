"""Sets a rank's CPU affinity and scheduling policy. Imports nothing that starts threads."""

import contextlib
import os

from commbench.core.world import World
from commbench.host.cores import core_share
from commbench.host.topology import Placement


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
    # mpiexec binds the workers that it starts.
    allowed = os.sched_getaffinity(0)
    cores = allowed & set(placement.cores) or allowed
    if share := core_share(cores, placement.core_index, placement.ranks_on_cores, world.threads):
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, share)


def current_placement() -> tuple[tuple[int, ...] | None, str | None]:
    """The cores and the policy that are in effect."""
    if not hasattr(os, "sched_getaffinity"):
        return None, None
    policies = ("SCHED_OTHER", "SCHED_BATCH", "SCHED_IDLE", "SCHED_FIFO", "SCHED_RR")
    names = {getattr(os, name): name for name in policies}
    return tuple(sorted(os.sched_getaffinity(0))), names.get(os.sched_getscheduler(0))
