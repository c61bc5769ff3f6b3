"""Takes one rank through a plan: allocate, measure, verify and report, group by group."""

from __future__ import annotations

import gc
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

import numpy as np
from pydantic import TypeAdapter

from commbench.spec.events import Event, Finished, Joined, Progress, Started
from commbench.spec.memory import rank_memory_bytes
from commbench.spec.plan import DDP_STEP, Case, Group, Plan
from commbench.spec.results import CaseResult, RankInfo, Span
from commbench.spec.units import format_bytes
from commbench.worker.clock import clock_for
from commbench.worker.collective_benchmark import CollectiveBenchmark
from commbench.worker.environment import describe_rank
from commbench.worker.headroom import free_bytes, is_out_of_memory, release_freed_memory
from commbench.worker.link import on_link
from commbench.worker.loop import Measured, TimingLoop
from commbench.worker.peers import Peers
from commbench.worker.steal import StealMeter
from commbench.worker.steps.ddp import DdpBenchmark
from commbench.worker.workload import Benchmark, Workload

STEP_BENCHMARKS: dict[str, Callable[[Sequence[Case], Peers], Benchmark]] = {DDP_STEP: DdpBenchmark}
# The share of a group's time that is taken to pass before sampling, and after it.
SET_UP_SHARE, WRAP_UP_SHARE = 0.15, 0.1


def run_plan(plan: Plan, peers: Peers, emit: Callable[[Event], None]) -> None:
    """Rank 0 speaks for all."""
    runner = _Runner(plan, peers, emit if peers.rank == 0 else lambda event: None)
    runner.run()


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
        # Leaves torch's own objects out of the collections between groups.
        gc.freeze()
        for group in self._plan.groups:
            self._run_group(group)
        # No rank may close its connections while another still reads from them.
        self._peers.share(None)

    def _run_group(self, group: Group) -> None:
        release_freed_memory()
        cases, number = group.cases, next(self._numbers)
        self._emit(Started(number, cases))
        self._current_s = group.expected_s
        self._report("setting up", 0.0)
        benchmark = self._allocate(cases)
        if not isinstance(benchmark, str):
            results = self._measure(benchmark, group, number)
        elif self._memory_bytes(cases[:1]) < self._memory_bytes(cases):
            # Fewer cases at a time need less.
            for half in (cases[: len(cases) // 2], cases[len(cases) // 2 :]):
                share = len(half) / len(cases)
                self._run_group(Group(half, share * group.budget_s, share * group.expected_s))
            return
        else:
            results = [CaseResult(case, number, "skipped", benchmark) for case in cases]
        self._behind_s += group.expected_s
        self._emit(Finished(tuple(results)))

    def _memory_bytes(self, cases: Sequence[Case]) -> int:
        return rank_memory_bytes(cases, self._plan.world)

    def _allocate(self, cases: Sequence[Case]) -> Benchmark | str:
        """The benchmark, or on every rank the reason why one rank has no memory for it."""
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
            build = STEP_BENCHMARKS.get(cases[0].benchmark, CollectiveBenchmark)
            benchmark = build(cases, self._peers)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            problem = f"out of memory while allocating about {format_bytes(needed)}"
        return self._peers.first_problem(problem) or benchmark

    def _measure(self, benchmark: Benchmark, group: Group, number: int) -> list[CaseResult]:
        peers = self._peers

        def sampled(phase: str, done: float) -> None:
            self._report(phase, SET_UP_SHARE + done * (1 - SET_UP_SHARE - WRAP_UP_SHARE))

        started = time.monotonic()
        benchmark.connect(lambda done: self._report("setting up", done * SET_UP_SHARE))
        warm_s = time.monotonic() - started
        loop = TimingLoop(peers, clock_for(peers.device), self._plan.sampling, sampled)
        with on_link(group.cases[0].link, peers):
            workloads = benchmark.workloads(loop.typical_s)
            steal = StealMeter()
            measured = loop.measure(workloads, group.budget_s, warm_s)
            steal_share = steal.share()
        results = []
        for case, workload, mine in zip(group.cases, workloads, measured, strict=True):
            self._report("checking", 1.0)
            result = self._conclude(case, number, workload, mine)
            results.append(replace(result, facts=replace(workload.facts, steal_share=steal_share)))
        return results

    def _conclude(self, case: Case, number: int, workload: Workload, mine: Measured) -> CaseResult:
        problem = self._peers.first_problem(workload.verify())
        ranks = [Measured(**one) for one in self._peers.collect(vars(mine))]
        timelines = tuple(
            tuple(Span(step, *span) for step, spans in enumerate(one.timelines) for span in spans)
            for one in ranks
        )
        return CaseResult(
            case,
            number,
            "wrong" if problem else "ok",
            problem,
            {name: np.array([one.samples[name] for one in ranks]) for name in mine.samples},
            timelines if mine.timelines else (),
        )

    def _report(self, phase: str, group_done: float) -> None:
        # Each report wakes the parent, which may take a rank's core for a moment.
        interval_s = min(1.0, self._plan.sampling.timeout_s / 10)
        now = time.monotonic()
        if phase != self._reported[0] or now - self._reported[1] >= interval_s:
            self._reported = phase, now
            done = (self._behind_s + group_done * self._current_s) / self._plan.expected_s
            self._emit(Progress(phase, done))
