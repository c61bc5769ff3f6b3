"""One round of `pairs`: each rank exchanges with its partner, or rests if it has none."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from commbench.benchmarks.collectives.workload import CollectiveBenchmark
from commbench.benchmarks.pairs.spec import round_pairs
from commbench.core.plan import Case
from commbench.worker.peers import Peers
from commbench.worker.stacks.stack import Team
from commbench.worker.workload import Action, Benchmark, Stopwatch, Workload


class _Rest:
    def connect(self, progress: Callable[[float], None]) -> None:
        pass

    def workloads(self, stopwatch: Stopwatch) -> list[Workload]:
        return [Workload(Action(lambda: None, marked=False), verify=lambda: None)]


def pair_benchmark(cases: Sequence[Case], peers: Peers) -> Benchmark:
    (case,) = cases
    for pair in round_pairs(str(case.between), case.pair_round or 0, peers.hosts):
        if peers.rank in pair:
            # Sends need no group of their own, and n rounds would open n times the connections.
            return CollectiveBenchmark(cases, peers, Team(pair, pair.index(peers.rank), None))
    return _Rest()
