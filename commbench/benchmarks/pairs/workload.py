"""One round of `pairs`: each rank exchanges data with its partner, or is idle if it has none."""

from collections.abc import Sequence
from typing import cast

from commbench.benchmarks.collectives.workload import CollectiveWorkloads
from commbench.benchmarks.pairs.spec import PairCase
from commbench.core.grouping import group_by
from commbench.core.plan import Group
from commbench.worker.backends.backend import ProcessGroup
from commbench.worker.peers import Peers
from commbench.worker.rank_runner import RankRunner
from commbench.worker.workload import Action, Stopwatch, Workload, Workloads


def run(runner: RankRunner, groups: Sequence[Group]) -> None:
    # One round of pairs at a time, so that a broken link leaves the earlier rounds complete.
    for of_round in group_by(groups, _round_of).values():
        runner.run_groups(_workloads, of_round)


def _round_of(group: Group) -> tuple[str, int]:
    return group.cases[0].link, cast(PairCase, group.cases[0]).pair_round


class _Pair(CollectiveWorkloads):
    # Pairs do not wait for each other.
    tracks_arrival = False


class _Idle(Workloads):
    def build(self, stopwatch: Stopwatch) -> list[Workload]:
        return [Workload(Action(lambda: None, marked=False), verify=lambda: None)]


def _workloads(cases: Sequence[PairCase], peers: Peers) -> Workloads:
    for pair in cases[0].rank_groups(peers.hosts):
        if peers.rank in pair:
            # Sends need no process group, and one per round would open n times the connections.
            return _Pair(cases, peers, ProcessGroup(pair, pair.index(peers.rank), None))
    return _Idle()
