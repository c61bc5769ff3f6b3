"""One round of `pairs`: each rank exchanges data with its partner, or is idle if it has none."""

from collections.abc import Sequence
from typing import cast

from commbench.benchmarks.collectives.workload import CollectiveWorkloads
from commbench.benchmarks.pairs.broken import broken_pairs
from commbench.benchmarks.pairs.spec import PairCase
from commbench.core.grouping import group_by
from commbench.core.plan import Group
from commbench.core.results import CaseResult
from commbench.launch.events import JOINING
from commbench.worker.backends.backend import ProcessGroup
from commbench.worker.pairwise import PairwisePeers
from commbench.worker.peers import Peers
from commbench.worker.rank_runner import RankRunner
from commbench.worker.workload import Action, Stopwatch, Workload, Workloads


def run(runner: RankRunner, groups: Sequence[Group]) -> None:
    # One round of pairs at a time, so that a broken link leaves the earlier rounds complete.
    for of_round in group_by(groups, _round_of).values():
        if isinstance(runner.peers, PairwisePeers):
            _run_unbroken(runner, runner.peers, of_round)
        else:
            runner.run_groups(_workloads, of_round)


def _run_unbroken(runner: RankRunner, peers: PairwisePeers, groups: Sequence[Group]) -> None:
    runner.report(JOINING, 0.0)
    pairs = groups[0].cases[0].rank_groups(peers.hosts)
    for status, reason, failure in broken_pairs(pairs, peers):
        pairs.remove(list(failure.ranks))
        for cases in (group.cases for group in groups):
            number = runner.start(cases)
            runner.finish([CaseResult(cases[0], number, status, reason, failure=failure)])
    own = next((pair for pair in pairs if peers.rank in pair), None)

    def build(cases: Sequence[PairCase], peers: Peers) -> Workloads:
        if not own:
            return _Idle()
        return _Pair(cases, peers, ProcessGroup(range(2), own.index(peers.rank), None))

    if pairs:
        with peers.connected(own):
            runner.run_groups(build, groups)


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
