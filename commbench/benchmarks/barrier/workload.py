"""The workload of a barrier, which has no data to allocate or to check."""

import itertools
import time
from collections.abc import Sequence
from functools import partial

from commbench.benchmarks.collectives.workload import process_group_of, run_in_groups
from commbench.core.case import Case
from commbench.core.plan import Group
from commbench.worker.peers import Peers
from commbench.worker.rank_runner import RankRunner
from commbench.worker.workload import Action, Stopwatch, Workload, Workloads

# Long enough for a broken barrier to let a rank through early.
CHECK_DELAY_S = 0.05

_checks = itertools.count()


def run(runner: RankRunner, groups: Sequence[Group]) -> None:
    run_in_groups(runner, BarrierWorkloads, groups)


class BarrierWorkloads(Workloads):
    tracks_arrival = True

    def __init__(self, cases: Sequence[Case], peers: Peers) -> None:
        (self._case,) = cases
        self._peers = peers
        self._group = process_group_of(self._case, peers)

    def build(self, stopwatch: Stopwatch) -> list[Workload]:
        barrier = partial(self._peers.backend.barrier, self._group.handle)
        action = Action(barrier, repeats=self._case.ops_per_sample, marked=False)
        return [Workload(action, self._verify)]

    def _verify(self) -> str | None:
        """Ranks check in at the store, the last one late. None may leave before all have."""
        store, group = self._peers.store, self._group
        assert store is not None
        key = f"commbench/barrier/{next(_checks)}/{group.members[0]}"
        self._peers.all_gather(None)
        if group.rank == group.size - 1:
            time.sleep(CHECK_DELAY_S)
        store.add(key, 1)
        self._peers.backend.barrier(group.handle)
        arrived = store.add(key, 0)
        if arrived == group.size:
            return None
        return f"left the barrier when only {arrived} of {group.size} ranks had arrived"
