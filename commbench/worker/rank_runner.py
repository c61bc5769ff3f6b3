"""Takes one rank through a plan: allocate, measure, verify and report."""

import gc
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from typing import Any, TypeVar

from commbench.core.case import Case
from commbench.core.discovery import modules_of
from commbench.core.errors import Failure
from commbench.core.grouping import group_by
from commbench.core.models import ModelProfile
from commbench.core.plan import Group, Plan
from commbench.core.results import CaseResult, RankInfo
from commbench.core.settings import validator
from commbench.core.units import NATIVE
from commbench.launch.events import JOINING, Event, Finished, Joined, Progress, Started
from commbench.text.numbers import format_bytes
from commbench.worker.collector import Collector
from commbench.worker.crashes import is_out_of_memory
from commbench.worker.device import device_of
from commbench.worker.environment import describe_rank
from commbench.worker.link import on_link
from commbench.worker.loop import Report, TimingLoop
from commbench.worker.passes import Passes, Series
from commbench.worker.peers import Peers
from commbench.worker.workload import Workload, Workloads

# The fractions of a stage's time that are assumed to pass before sampling, and after it.
SET_UP_SHARE, WRAP_UP_SHARE = 0.15, 0.1
# With --time, this fraction of what is left after the setup is kept for the checks.
CHECK_SHARE = 0.05

Built = TypeVar("Built")
Build = Callable[[Sequence[Any], Peers], Built]


@dataclass(frozen=True)
class Ready:
    """A group whose workloads have been allocated."""

    group: Group
    number: int
    built: Workloads


class RankRunner:
    """A benchmark's `workload` module has a function `run(runner, groups)` that calls this."""

    def __init__(
        self, plan: Plan, peers: Peers, emit: Callable[[Event], None], assigned_at: float
    ) -> None:
        self.peers = peers
        self._plan = plan
        self._device = device_of(peers.device)
        # Rank 0 reports for all.
        self._emit = emit if peers.rank == 0 else lambda event: None
        self._numbers: dict[tuple[Case, ...], int] = {}
        self._finished_s = self._current_s = 0.0
        self._reported = ("", 0.0)
        left_s = plan.time_left_s
        self._deadline = self._stage_deadline = None if left_s is None else assigned_at + left_s

    def run_plan(self) -> None:
        workload = next(modules_of(type(self._plan.cases[0]), "workload"))
        ranks = self.peers.gather(asdict(describe_rank(self.peers)))
        self._emit(Joined(validator(tuple[RankInfo, ...])(ranks)))
        # Leaves torch's own objects, but none of an earlier plan's, out of later collections.
        self._device.release_freed_memory()
        gc.freeze()
        workload.run(self, self._plan.groups)
        # No rank may close its connections while another still reads from them.
        self.peers.all_gather(None)

    def run_groups(
        self,
        build: Build[Workloads],
        groups: Sequence[Group],
        join: Callable[[Case], object] | None = None,
    ) -> None:
        """The groups of each link take turns, as far as they fit in memory together.

        `join` forms the process groups that `build` needs, because `build` must not.
        """
        free_bytes = self._free_bytes()
        kept: dict[Case, Workloads] = {}
        for pending in group_by(groups, lambda group: group.cases[0].link).values():
            while pending:
                together = self._fitting(pending, free_bytes)
                kept = {key: kept[key] for key in map(_on_any_link, together) if key in kept}
                self.next_stage(sum(group.expected_s for group in together or pending[:1]))
                ready = self._allocate_next(build, pending, len(together) or 1, kept, join)
                if ready:
                    self.finish(self.measure(ready))
                kept = {_on_any_link(one.group): one.built for one in ready}
                del ready

    def _fitting(self, groups: Sequence[Group], free_bytes: int) -> Sequence[Group]:
        totals = accumulate(self._plan.memory_bytes(group.cases) for group in groups)
        return groups[: sum(total <= free_bytes for total in totals)]

    def _allocate_next(
        self,
        build: Build[Workloads],
        pending: list[Group],
        count: int,
        kept: dict[Case, Workloads],
        join: Callable[[Case], object] | None,
    ) -> list[Ready]:
        """Takes up to `count` groups from `pending`. One that fails alone is split or skipped."""
        ready: list[Ready] = []
        while len(ready) < count:
            group, memory_bytes = pending[0], self._plan.memory_bytes
            number, cases = self.start(group.cases), group.cases
            if join:
                self.report(JOINING, 0.0)
                join(cases[0])
            built = _reused(kept, group) or self.allocate(build, cases)
            if isinstance(built, Workloads):
                ready.append(Ready(pending.pop(0), number, built))
                continue
            if not ready:
                del pending[0]
                if memory_bytes(cases[:1]) < memory_bytes(cases):
                    # Fewer cases at a time need less memory.
                    self._current_s, half = 0.0, len(cases) // 2
                    pending[:0] = [group.only(cases[:half]), group.only(cases[half:])]
                else:
                    self.finish(skipped(cases, number, built))
            break
        return ready

    def start(self, cases: tuple[Case, ...]) -> int:
        """Announces the cases that fail if a rank does now. Returns their group's number."""
        number = self._numbers.setdefault(cases, len(self._numbers))
        self._emit(Started(number, cases))
        return number

    def next_stage(self, expected_s: float) -> None:
        """Later progress reports are fractions of this much time, and --time is shared by it."""
        self._finished_s, self._current_s = self._finished_s + self._current_s, expected_s
        if self._deadline is not None:
            share = expected_s / max(self._plan.expected_s - self._finished_s, expected_s)
            self._stage_deadline = (now := time.monotonic()) + share * (self._deadline - now)

    def stage_left_s(self) -> float | None:
        """With --time, how long the current stage may still take."""
        if self._stage_deadline is None:
            return None
        return max(float(self.peers.all_gather(self._stage_deadline - time.monotonic())[0]), 0.0)

    def finish(self, results: Sequence[CaseResult]) -> None:
        self._emit(Finished(tuple(results)))

    def _free_bytes(self) -> int:
        self._device.release_freed_memory()
        # All ranks free their memory first, and none allocates until all have checked.
        self.peers.all_gather(None)
        return int(min(self.peers.all_gather(self._device.free_bytes(self.peers.placement))))

    def has_room(self, cases: Sequence[Case], more: Callable[[ModelProfile], int]) -> bool:
        """Whether every rank has memory for `cases`, and for `more` bytes beside them."""
        assert self._plan.model
        return self._plan.memory_bytes(cases) + more(self._plan.model) <= self._free_bytes()

    def allocate(self, build: Build[Built], cases: Sequence[Case]) -> Built | str:
        """What `build` makes, or on every rank the reason why it cannot be measured."""
        if reason := self._plan.link_problem(cases):
            return reason
        self.setting_up(0.0)
        if (needed := self._plan.memory_bytes(cases)) > (free := self._free_bytes()):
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

    def measure(self, groups: Sequence[Ready]) -> list[CaseResult]:
        """Times groups of one link in turns, and checks them. Only rank 0 gets the samples."""
        warm_s = [self._connect(groups, index) for index in range(len(groups))]
        loop = self.timing_loop(self.sampling)
        with self.on_link(groups[0].group.cases[0].link):
            owners: dict[Series, Ready] = {}
            for one, seconds in zip(groups, warm_s, strict=True):
                self._resume(one)
                owners[Series(one.built.build(loop.typical_s), one.group.budget_s, seconds)] = one
            collector = Collector(self.peers)

            def results(series: Series) -> list[CaseResult]:
                one = owners[series]
                return collector.results(one.group.cases, one.number, series, one.built)

            def end_turn(series: Series) -> list[CaseResult]:
                so_far = results(series)
                self.finish([replace(result, partial=True) for result in so_far])
                return so_far

            left_s = self.stage_left_s()
            limit_s = None if left_s is None else (1 - CHECK_SHARE) * left_s
            sampling, begin_turn = self._plan.sampling, lambda one: self._resume(owners[one])
            Passes(loop, self.peers, sampling, list(owners), begin_turn, end_turn, limit_s).run()
            collector.stop()
        checked: list[CaseResult] = []
        for series, one in owners.items():
            self._resume(one)
            checked += map(self._checked, results(series), series.workloads)
        return checked

    def on_link(self, link: str) -> AbstractContextManager[None]:
        return on_link(link, self.peers, self._plan.has_private_network)

    def _resume(self, ready: Ready) -> None:
        self._emit(Started(ready.number, ready.group.cases))

    def _connect(self, groups: Sequence[Ready], index: int) -> float:
        self._resume(groups[index])
        started = time.monotonic()
        groups[index].built.connect(lambda done: self.setting_up((index + done) / len(groups)))
        return time.monotonic() - started

    def _checked(self, result: CaseResult, workload: Workload) -> CaseResult:
        self.report("checking", 1.0)
        if (problem := self.peers.first_problem(workload.verify())) is None:
            return result
        failure = Failure.of("wrong-result", problem[:1], self.peers.hosts)
        return replace(result, status="wrong", reason=problem[1], failure=failure)

    def timing_loop(self, report: Report) -> TimingLoop:
        return TimingLoop(self.peers, self._device, report)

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
            self._emit(Progress(phase, min(done, 1.0)))


def skipped(cases: Sequence[Case], number: int, reason: str) -> list[CaseResult]:
    return [CaseResult(case, number, "skipped", reason) for case in cases]


def _on_any_link(group: Group) -> Case:
    return replace(group.cases[0].sweep_key(), link=NATIVE)


def _reused(kept: dict[Case, Workloads], group: Group) -> Workloads | None:
    built = kept.pop(_on_any_link(group), None)
    return built if built and built.switch_to(group.cases) else None
