"""Checks, profiles and times a parallelism strategy other than DDP."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from commbench.benchmarks.steps.live_memory import peak_bytes
from commbench.benchmarks.steps.replicas import replica_problem
from commbench.benchmarks.steps.spec import ONE_PROCESS, SHARDS, StepFacts, Traffic
from commbench.benchmarks.strategies.reference import Reference
from commbench.benchmarks.strategies.spec import StrategyCase
from commbench.benchmarks.strategies.strategy import Strategy
from commbench.benchmarks.strategies.transfers import NoComm, StepTransfers
from commbench.core.plan import Group
from commbench.worker.compiling import compilation_clock, eager
from commbench.worker.peers import Peers
from commbench.worker.rank_runner import RankRunner
from commbench.worker.workload import Action, Stopwatch, Workload, Workloads


def run_strategy(kind: type[Strategy[Any]], runner: RankRunner, groups: Sequence[Group]) -> None:
    """With its class as the first argument, this is the `run` of a strategy's `workload` module."""
    runner.run_groups(partial(StrategyWorkloads, kind, runner), groups)


class StrategyWorkloads(Workloads):
    """Sharding a model needs the other ranks, so everything is built in `connect`."""

    def __init__(
        self,
        kind: type[Strategy[Any]],
        runner: RankRunner,
        cases: Sequence[StrategyCase],
        peers: Peers,
    ) -> None:
        self._kind, self._runner = kind, runner
        self._cases = cases
        self._peers = peers
        self._no_comm = NoComm()
        self._workloads: list[Workload] = []

    def switch_to(self, cases: Sequence[StrategyCase]) -> bool:
        return [replace(case, link=self._cases[0].link) for case in cases] == list(self._cases)

    def connect(self, progress: Callable[[float], None]) -> None:
        if self._workloads:
            return
        first = self._cases[0]
        has_room = not first.can_skip_whole or self._runner.has_room(self._cases, first.whole_bytes)
        self._no_comm.has_room = has_room
        reference = Reference(self._kind, first, self._peers) if has_room else None
        for done, case in enumerate(self._cases):
            report = partial(progress, (done + 1) / (len(self._cases) + 1))
            report()
            spent_s = compilation_clock(case.is_compiled)
            if reference:
                strategy, params = self._kind(case, self._peers), reference.params
                problem = reference.first_step_problem(strategy)
            else:
                strategy, problem, params = self._kind.without_whole(case, self._peers)
            report()
            for _ in range(strategy.settling_steps + case.is_compiled):
                strategy.step()
            against = ONE_PROCESS if reference else SHARDS
            facts = StepFacts(params=params, compile_s=spent_s(), checked_against=against)
            self._workloads.append(self._workload(strategy, problem, facts))

    def build(self, stopwatch: Stopwatch) -> list[Workload]:
        return self._workloads

    def _workload(self, strategy: Strategy[Any], problem: str | None, facts: StepFacts) -> Workload:
        case, peers, recording = strategy.case, self._peers, StepTransfers()
        with recording.active(), eager(case.is_compiled):
            memory_bytes = peak_bytes(strategy.step, peers.device)
        by_rank = peers.all_gather(list(map(vars, recording.traffic())))
        busiest = max(by_rank, key=lambda traffic: sum(one["sent_bytes"] for one in traffic))
        full = Action(lambda marks: strategy.step(marks.end_phase))
        comm_only = None
        if case.measures_overlap:
            comm_only = Action(strategy.transfers_alone() or recording.replay(), marked=False)

        def verify() -> str | None:
            drift = replica_problem(strategy.weights(), strategy.frozen, peers)
            return problem or drift

        return Workload(
            full,
            verify,
            compute_only=Action(
                lambda marks: strategy.step(marks.end_phase, learn=False),
                within=partial(strategy.without_comm, self._no_comm),
            ),
            comm_only=comm_only,
            instrumented=full if strategy.has_timeline else None,
            facts=replace(
                facts,
                memory_bytes=tuple(peers.all_gather(memory_bytes)),
                traffic=tuple(Traffic(**one) for one in busiest),
            ),
        )
