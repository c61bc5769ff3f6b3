"""Takes one rank through a plan: allocate, measure, verify and report, group by group."""

from __future__ import annotations

import gc
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import TypeVar

import numpy as np
from pydantic import TypeAdapter

from commbench.benchmarks.barrier.workload import BarrierBenchmark
from commbench.benchmarks.collectives.workload import CollectiveBenchmark
from commbench.benchmarks.ddp.workload import DdpBenchmark
from commbench.benchmarks.pairs.workload import pair_benchmark
from commbench.benchmarks.tune.profiling import CostProbe
from commbench.benchmarks.tune.simulation import StepCosts
from commbench.benchmarks.tune.workload import pick_cases, with_predictions
from commbench.core.collectives import BARRIER
from commbench.core.memory import rank_memory_bytes
from commbench.core.plan import TUNE, Case, Group, Plan
from commbench.core.results import LATE, CaseResult, RankInfo, Span, Status
from commbench.core.units import format_bytes
from commbench.launch.events import Event, Finished, Joined, Progress, Started
from commbench.worker.clock import clock_for
from commbench.worker.crashes import is_out_of_memory
from commbench.worker.environment import describe_rank
from commbench.worker.headroom import free_bytes, release_freed_memory
from commbench.worker.host_clocks import HostClocks
from commbench.worker.link import on_link
from commbench.worker.loop import Measured, Report, TimingLoop
from commbench.worker.peers import Peers
from commbench.worker.steal import StealMeter
from commbench.worker.workload import Benchmark, Workload

# The share of a group's time that is taken to pass before sampling, and after it.
SET_UP_SHARE, WRAP_UP_SHARE = 0.15, 0.1
# What `tune` spends on measuring costs: a share of its whole time, and of its sampling budget.
PROBING_SHARE, PROBING_BUDGET_SHARE = 0.3, 0.4

Allocated = TypeVar("Allocated")


def run_plan(plan: Plan, peers: Peers, emit: Callable[[Event], None]) -> None:
    """Rank 0 speaks for all."""
    runner = _Runner(plan, peers, emit if peers.rank == 0 else lambda event: None)
    runner.run()


def _benchmark_for(case: Case) -> Callable[[Sequence[Case], Peers], Benchmark]:
    if case.is_strategy:
        # These take a second to import, and need a newer torch than the rest.
        from commbench.benchmarks.strategies.workload import StrategyBenchmark

        return StrategyBenchmark
    if case.is_ddp:
        return DdpBenchmark
    if case.between:
        return pair_benchmark
    return BarrierBenchmark if case.benchmark == BARRIER else CollectiveBenchmark


class _Runner:
    def __init__(self, plan: Plan, peers: Peers, emit: Callable[[Event], None]) -> None:
        self._plan = plan
        self._peers = peers
        self._emit = emit
        self._numbers = itertools.count()
        self._behind_s = self._current_s = 0.0
        self._reported = ("", 0.0)

    def run(self) -> None:
        ranks = self._peers.collect(asdict(describe_rank(self._peers)))
        self._emit(Joined(TypeAdapter(tuple[RankInfo, ...]).validate_python(ranks)))
        # Leaves torch's own objects, and none of an earlier plan's, out of later collections.
        release_freed_memory()
        gc.freeze()
        for group in self._plan.groups:
            (self._tune if self._plan.benchmark == TUNE else self._run_group)(group)
        # No rank may close its connections while another still reads from them.
        self._peers.share(None)

    def _run_group(self, group: Group) -> None:
        cases, number = group.cases, self._start(group)
        # A benchmark's constructor talks to no other rank, so its group is formed here.
        if cases[0].groups:
            self._report("joining", 0.0)
            self._peers.team(cases[0].groups)
        benchmark: Benchmark | str = self._allocate(_benchmark_for(cases[0]), cases)
        if isinstance(benchmark, str) and self._memory_bytes(cases[:1]) < self._memory_bytes(cases):
            # Fewer cases at a time need less.
            for half in (cases[: len(cases) // 2], cases[len(cases) // 2 :]):
                self._run_group(group.only(half))
            return
        self._emit(Finished(tuple(self._results(benchmark, group, number))))

    def _tune(self, group: Group) -> None:
        number = self._start(replace(group, expected_s=PROBING_SHARE * group.expected_s))
        costs = self._measure_costs(group)
        self._behind_s += self._current_s
        self._current_s = group.expected_s - self._current_s
        benchmark: Benchmark | str
        if isinstance(costs, str):
            cases, benchmark = list(group.cases), costs
        else:
            self._report("simulating", 0.0)
            picks = pick_cases(group.cases, costs, group.budget_s)
            # Only caps that take turns can be compared, so short of memory the last picks go.
            for count in range(len(picks), 0, -1) or [0]:
                cases = [*group.cases, *picks[:count]]
                if not isinstance(benchmark := self._allocate(DdpBenchmark, cases), str):
                    break
        results = self._results(
            benchmark, Group(tuple(cases), group.budget_s, self._current_s), number
        )
        # Rank 0 alone has everyone's samples.
        if self._peers.rank == 0 and not isinstance(costs, str) and results[0].status == "ok":
            results = with_predictions(results, costs)
        self._emit(Finished(tuple(results)))

    def _measure_costs(self, group: Group) -> StepCosts | str:
        probe = self._allocate(CostProbe, group.cases)
        if isinstance(probe, str):
            return probe
        probe.connect(self._setting_up)
        with on_link(group.cases[0].link, self._peers):
            loop = self._loop(lambda phase, done: self._sampling("measuring costs", done))
            return probe.measure(loop, PROBING_BUDGET_SHARE * group.budget_s)

    def _start(self, group: Group) -> int:
        number = next(self._numbers)
        self._emit(Started(number, group.cases))
        self._current_s = group.expected_s
        return number

    def _memory_bytes(self, cases: Sequence[Case]) -> int:
        return rank_memory_bytes(cases, self._plan.world, self._plan.model)

    def _allocate(
        self, build: Callable[[Sequence[Case], Peers], Allocated], cases: Sequence[Case]
    ) -> Allocated | str:
        """What `build` makes, or on every rank the reason why one rank has no memory for it."""
        release_freed_memory()
        self._setting_up(0.0)
        # Waits until all ranks have freed the group before; none allocates until all have looked.
        self._peers.share(None)
        needed, free = self._memory_bytes(cases), min(self._peers.share(free_bytes(self._peers)))
        if needed > free:
            return (
                f"not enough memory: needs about {format_bytes(needed)} a rank, "
                f"and {format_bytes(free)} a rank is free"
            )
        problem = None
        try:
            built = build(cases, self._peers)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            problem = f"out of memory while allocating about {format_bytes(needed)}"
        return self._peers.first_problem(problem) or built

    def _results(self, benchmark: Benchmark | str, group: Group, number: int) -> list[CaseResult]:
        if isinstance(benchmark, str):
            results = [CaseResult(case, number, "skipped", benchmark) for case in group.cases]
        else:
            results = self._measure(benchmark, group, number)
        self._behind_s += group.expected_s
        return results

    def _measure(self, benchmark: Benchmark, group: Group, number: int) -> list[CaseResult]:
        started = time.monotonic()
        benchmark.connect(self._setting_up)
        warm_s = time.monotonic() - started
        loop = self._loop(self._sampling)
        clocks = HostClocks(self._peers)
        clocks.compare()
        with on_link(group.cases[0].link, self._peers):
            workloads = benchmark.workloads(loop.typical_s)
            steal = StealMeter()
            measured = loop.measure(workloads, group.budget_s, warm_s)
            steal_share = steal.share()
        clocks.compare()
        return [
            self._conclude(case, number, workload, mine, steal_share, clocks)
            for case, workload, mine in zip(group.cases, workloads, measured, strict=True)
        ]

    def _loop(self, report: Report) -> TimingLoop:
        return TimingLoop(self._peers, clock_for(self._peers.device), self._plan.sampling, report)

    def _conclude(
        self,
        case: Case,
        number: int,
        workload: Workload,
        mine: Measured,
        steal_share: float | None,
        clocks: HostClocks,
    ) -> CaseResult:
        self._report("checking", 1.0)
        problem = self._peers.first_problem(workload.verify())
        ranks = [Measured(**one) for one in self._peers.collect(vars(mine))]
        timelines = tuple(
            tuple(Span(step, *span) for step, spans in enumerate(one.timelines) for span in spans)
            for one in ranks
        )
        samples = {name: np.array([one.samples[name] for one in ranks]) for name in mine.samples}
        facts = replace(workload.facts, steal_share=steal_share)
        # A step's ranks meet only after much compute, so when they began it says nothing.
        # And pairs do not wait for each other.
        if len(ranks) > 1 and not (case.is_step or case.between):
            samples[LATE] = clocks.lateness_s([one.arrivals_s for one in ranks])
            facts = replace(facts, clock_error_s=clocks.error_s)
        status: Status = "wrong" if problem else "ok"
        kept_timelines = timelines if mine.timelines else ()
        return CaseResult(case, number, status, problem, samples, kept_timelines, facts)

    def _setting_up(self, done: float) -> None:
        self._report("setting up", done * SET_UP_SHARE)

    def _sampling(self, phase: str, done: float) -> None:
        self._report(phase, SET_UP_SHARE + done * (1 - SET_UP_SHARE - WRAP_UP_SHARE))

    def _report(self, phase: str, group_done: float) -> None:
        # Each report wakes the parent, which may take a rank's core for a moment.
        interval_s = min(1.0, self._plan.sampling.timeout_s / 10)
        now = time.monotonic()
        if phase != self._reported[0] or now - self._reported[1] >= interval_s:
            self._reported = phase, now
            done = (self._behind_s + group_done * self._current_s) / self._plan.expected_s
            self._emit(Progress(phase, done))
