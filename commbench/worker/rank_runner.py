"""Takes one rank through a plan: allocate, measure, verify and report, group by group."""

import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any, TypeVar

import numpy as np

from commbench.core.case import Case
from commbench.core.errors import Failure
from commbench.core.plan import Group, Plan
from commbench.core.registry import benchmarks
from commbench.core.results import LATE, CaseResult, RankInfo, Span
from commbench.core.settings import validator
from commbench.core.units import format_bytes
from commbench.launch.events import JOINING, Event, Finished, Joined, Progress, Started
from commbench.worker.crashes import is_out_of_memory
from commbench.worker.device import device_of
from commbench.worker.environment import describe_rank
from commbench.worker.host_clocks import HostClocks
from commbench.worker.link import on_link
from commbench.worker.loop import Measured, Report, TimingLoop
from commbench.worker.peers import Peers
from commbench.worker.steal import StealMeter
from commbench.worker.workload import Workload, Workloads

# The fractions of a group's time that are assumed to pass before sampling, and after it.
SET_UP_SHARE, WRAP_UP_SHARE = 0.15, 0.1

Built = TypeVar("Built")
Build = Callable[[Sequence[Any], Peers], Built]


class RankRunner:
    """A benchmark's `workload` module has a function `run(runner, group)` that calls this."""

    def __init__(self, plan: Plan, peers: Peers, emit: Callable[[Event], None]) -> None:
        self.peers = peers
        self._plan = plan
        self._device = device_of(peers.device)
        # Rank 0 reports for all.
        self._emit = emit if peers.rank == 0 else lambda event: None
        self._number = -1
        self._finished_s = self._current_s = 0.0
        self._reported = ("", 0.0)

    def run_plan(self) -> None:
        workload = next(benchmarks()[self._plan.benchmark].modules("workload"))
        ranks = self.peers.gather(asdict(describe_rank(self.peers)))
        self._emit(Joined(validator(tuple[RankInfo, ...])(ranks)))
        # Leaves torch's own objects, but none of an earlier plan's, out of later collections.
        self._device.release_freed_memory()
        gc.freeze()
        for group in self._plan.groups:
            workload.run(self, group)
        # No rank may close its connections while another still reads from them.
        self.peers.all_gather(None)

    def run_group(
        self, build: Build[Workloads], group: Group, join: Callable[[], object] | None = None
    ) -> None:
        """`join` forms the process groups that `build` needs, because `build` must not."""
        cases, memory_bytes = group.cases, self._plan.memory_bytes
        self.start(cases, group.expected_s)
        if join:
            self.report(JOINING, 0.0)
            join()
        workloads = self.allocate(build, cases)
        if isinstance(workloads, str) and memory_bytes(cases[:1]) < memory_bytes(cases):
            # Fewer cases at a time need less memory.
            self._current_s = 0.0
            for half in (cases[: len(cases) // 2], cases[len(cases) // 2 :]):
                self.run_group(build, group.only(half), join)
        else:
            self.finish(self.measure(workloads, group))

    def start(self, cases: tuple[Case, ...], expected_s: float) -> None:
        self._number += 1
        self._emit(Started(self._number, cases))
        self.next_stage(expected_s)

    def next_stage(self, expected_s: float) -> None:
        """Later progress reports are fractions of this much time."""
        self._finished_s, self._current_s = self._finished_s + self._current_s, expected_s

    def finish(self, results: Sequence[CaseResult]) -> None:
        self._emit(Finished(tuple(results)))

    def allocate(self, build: Build[Built], cases: Sequence[Case]) -> Built | str:
        """What `build` makes, or on every rank the reason why one rank has no memory for it."""
        self._device.release_freed_memory()
        self.setting_up(0.0)
        # All ranks free the previous group first, and none allocates until all have checked.
        self.peers.all_gather(None)
        needed = self._plan.memory_bytes(cases)
        if needed > (
            free := min(self.peers.all_gather(self._device.free_bytes(self.peers.placement)))
        ):
            return (
                f"not enough memory: needs about {format_bytes(needed)} per rank, "
                f"and {format_bytes(free)} per rank is free"
            )
        problem = None
        try:
            built = build(cases, self.peers)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            problem = f"out of memory while allocating about {format_bytes(needed)}"
        found = self.peers.first_problem(problem)
        return found[1] if found else built

    def measure(self, built: Workloads | str, group: Group) -> list[CaseResult]:
        if isinstance(built, str):
            return [CaseResult(case, self._number, "skipped", built) for case in group.cases]
        started = time.monotonic()
        built.connect(self.setting_up)
        warm_s = time.monotonic() - started
        loop, clocks = self.timing_loop(self.sampling), HostClocks(self.peers)
        clocks.compare()
        with on_link(group.cases[0].link, self.peers):
            workloads = built.build(loop.typical_s)
            steal = StealMeter()
            measured = loop.measure(workloads, group.budget_s, warm_s)
            steal_share = steal.share()
        clocks.compare()
        arrivals = clocks if built.tracks_arrival else None
        return [
            self._conclude(case, workload, mine, steal_share, arrivals)
            for case, workload, mine in zip(group.cases, workloads, measured, strict=True)
        ]

    def timing_loop(self, report: Report) -> TimingLoop:
        return TimingLoop(self.peers, self._device, self._plan.sampling, report)

    def _conclude(
        self,
        case: Case,
        workload: Workload,
        mine: Measured,
        steal_share: float | None,
        clocks: HostClocks | None,
    ) -> CaseResult:
        self.report("checking", 1.0)
        problem = self.peers.first_problem(workload.verify())
        ranks = [Measured(**one) for one in self.peers.gather(vars(mine))]
        timelines = tuple(
            tuple(Span(step, *span) for step, spans in enumerate(one.timelines) for span in spans)
            for one in (ranks if mine.timelines else ())
        )
        samples = {name: np.array([one.samples[name] for one in ranks]) for name in mine.samples}
        facts = replace(workload.facts, steal_share=steal_share)
        if clocks and len(ranks) > 1:
            samples[LATE] = clocks.lateness_s([one.arrivals_s for one in ranks])
            facts = replace(facts, clock_error_s=clocks.error_s)
        result = CaseResult(case, self._number, "ok", None, samples, timelines, facts)
        if problem is None:
            return result
        failure = Failure.of("wrong-result", problem[:1], self.peers.hosts)
        return replace(result, status="wrong", reason=problem[1], failure=failure)

    def setting_up(self, done: float) -> None:
        self.report("setting up", done * SET_UP_SHARE)

    def sampling(self, phase: str, done: float) -> None:
        self.report(phase, SET_UP_SHARE + done * (1 - SET_UP_SHARE - WRAP_UP_SHARE))

    def report(self, phase: str, stage_done: float) -> None:
        # Each report wakes the parent, which may take a rank's core for a moment.
        interval_s = min(1.0, self._plan.sampling.timeout_s / 10)
        now = time.monotonic()
        if phase != self._reported[0] or now - self._reported[1] >= interval_s:
            self._reported = phase, now
            done = (self._finished_s + stage_done * self._current_s) / self._plan.expected_s
            self._emit(Progress(phase, done))
