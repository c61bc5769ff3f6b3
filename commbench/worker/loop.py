"""The timing loop. Every time that commbench reports is taken here."""

import gc
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np

from commbench.analysis.stopping import more_rounds
from commbench.core.case import NO_COMM
from commbench.core.plan import MIN_ROUNDS, Sampling
from commbench.worker.device import Device
from commbench.worker.peers import Peers
from commbench.worker.workload import Action, Marks, Workload

MAX_WARMUP_ROUNDS = 10
WARMUP_BUDGET_SHARE = 0.1
# An action that is timed outside the rounds gets this many calls, or fewer if it is slow.
PROBE_CALLS = 5
PROBE_S = 0.5
# The median of three leaves out a cold first call.
WARM_PROBE_CALLS = 3
MAX_PROBE_ROUNDS = 25

# Takes the phase, and the fraction of the group's sampling that is done.
Report = Callable[[str, float], None]


@dataclass(frozen=True)
class Timing:
    time_s: float
    spans: list[tuple[str, float, float]]
    # When the call began, on the host's clock.
    arrived_s: float

    def phases(self) -> dict[str, float]:
        """The time under each name's first word; a phase recurs with each pass or microbatch."""
        totals: dict[str, float] = defaultdict(float)
        for name, start_s, end_s in self.spans:
            totals[name.partition(" ")[0]] += end_s - start_s
        return totals


@dataclass
class Measured:
    """What one rank measured of one case."""

    samples: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    # The spans of each instrumented step.
    timelines: list[list[tuple[str, float, float]]] = field(default_factory=list)
    arrivals_s: list[float] = field(default_factory=list)


class TimingLoop:
    def __init__(self, peers: Peers, clock: Device, sampling: Sampling, report: Report) -> None:
        self._peers = peers
        self._clock = clock
        self._sampling = sampling
        self._report = report
        self._phase = "calibrating"
        self._done = 0.0
        # Seeded, so that all ranks shuffle alike.
        self._order = random.Random(0)

    def time(self, action: Action) -> Timing:
        """One sample: a barrier, then the action."""
        self._report(self._phase, self._done)
        if action.prepare:
            action.prepare()
        clock, marks, calls = self._clock, Marks(self._clock), range(action.repeats)
        now, run = clock.now, partial(action.run, marks) if action.marked else action.run
        with action.within():
            clock.synchronize()
            self._peers.barrier()
            # Caches are cold after a barrier, so each Python call here adds about a microsecond.
            arrived_s = time.monotonic()
            start = marks.start = now()
            for _ in calls:
                run()
            end = now()
            clock.synchronize()
        return Timing(clock.seconds(start, end) / action.repeats, marks.spans(), arrived_s)

    def typical_s(self, action: Action) -> float:
        """An action's median time, the same on every rank."""
        timings = self._probe(action, WARM_PROBE_CALLS)
        by_rank = self._peers.all_gather([timing.time_s for timing in timings])
        return float(np.median(np.max(by_rank, axis=0)))

    def interleaved(self, actions: Sequence[Action], budget_s: float) -> list[list[Timing]]:
        """Each action's timings over a few rounds, with all their spans."""
        timings: list[list[Timing]] = [[] for _ in actions]
        started = time.monotonic()
        with _collector_paused():
            for rounds in range(1, MAX_PROBE_ROUNDS + 1):
                for index in self._order.sample(range(len(actions)), len(actions)):
                    timings[index].append(self.time(actions[index]))
                # Whether another round would still end within the budget.
                next_end_s = (time.monotonic() - started) * (rounds + 1) / rounds
                self._done = min(rounds / WARM_PROBE_CALLS, next_end_s / budget_s, 1.0)
                if rounds >= WARM_PROBE_CALLS and self._agree(next_end_s > budget_s):
                    break
        return timings

    def measure(
        self, workloads: Sequence[Workload], budget_s: float, warm_s: float
    ) -> list[Measured]:
        """Times the workloads in interleaved rounds. They have already run for `warm_s`."""
        with _collector_paused():
            self._warm_up(workloads, WARMUP_BUDGET_SHARE * budget_s - warm_s)
            measured = self._sample(workloads, budget_s)
            self._phase, self._done = "finishing", 1.0
            self._add_extras(workloads, measured)
        return measured

    def _warm_up(self, workloads: Sequence[Workload], allowed_s: float) -> None:
        self._phase = "warming up"
        fixed = self._sampling.warmup
        started = time.monotonic()
        for _ in range(MAX_WARMUP_ROUNDS if fixed is None else fixed):
            if fixed is None and self._agree(time.monotonic() - started >= allowed_s):
                break
            self._round(workloads, [Measured() for _ in workloads])

    def _sample(self, workloads: Sequence[Workload], budget_s: float) -> list[Measured]:
        self._phase = "measuring"
        measured = [Measured() for _ in workloads]
        fixed = self._sampling.iters
        started = time.monotonic()
        rounds, target = 0, fixed or MIN_ROUNDS

        def advance(share_of_round: float) -> None:
            by_rounds = (rounds + share_of_round) / (fixed or MIN_ROUNDS)
            by_time = 1.0 if fixed else (time.monotonic() - started) / budget_s
            self._done = min(by_rounds, by_time, 1.0)

        while rounds < target:
            self._round(workloads, measured, advance)
            rounds += 1
            if rounds == target and not fixed:
                target += self._more_rounds(measured, time.monotonic() - started, budget_s)
        return measured

    def _round(
        self,
        workloads: Sequence[Workload],
        measured: Sequence[Measured],
        advance: Callable[[float], None] = lambda share: None,
    ) -> None:
        turns = self._order.sample(range(len(workloads)), len(workloads))
        # With an even count, starting in forward order pairs up all cases. An odd count varies.
        first_flipped = len(turns) % 2 == 1 and self._order.random() < 0.5
        last: tuple[Action, Timing] | None = None
        for position, index in enumerate(turns):
            workload, samples = workloads[index], measured[index].samples
            # The full action runs between the two that it is compared with. Alternating the order
            # cancels linear drift, and lets adjacent cases share one compute-only sample.
            actions = [
                ("comm_s", workload.comm_only),
                ("time_s", workload.full),
                ("compute_s", workload.compute_only),
            ]
            flipped = (position + first_flipped) % 2 == 1
            for name, action in reversed(actions) if flipped else actions:
                if action is None:
                    continue
                if last is None or last[0] is not action:
                    last = action, self.time(action)
                samples[name].append(last[1].time_s)
                if action is workload.full:
                    measured[index].arrivals_s.append(last[1].arrived_s)
                prefix = "" if action is workload.full else NO_COMM
                for phase, phase_s in last[1].phases().items():
                    samples[f"{prefix}{phase}_s"].append(phase_s)
            advance((position + 1) / len(turns))

    def _more_rounds(self, measured: Sequence[Measured], elapsed_s: float, budget_s: float) -> int:
        by_rank = self._peers.gather([one.samples for one in measured])
        wanted = 0
        if by_rank:
            cases = [
                {name: np.array([rank[name] for rank in ranks]) for name in ranks[0]}
                for ranks in zip(*by_rank, strict=True)
            ]
            wanted = more_rounds(cases, elapsed_s, budget_s)
        return int(self._peers.all_gather(wanted)[0])

    def _add_extras(self, workloads: Sequence[Workload], measured: Sequence[Measured]) -> None:
        for workload, result in zip(workloads, measured, strict=True):
            if workload.instrument:
                result.timelines = [timing.spans for timing in self._probe(workload.instrument())]
        # Cases may share an extra, which is then timed once.
        probe = cache(partial(self._probe, least_calls=WARM_PROBE_CALLS))
        for workload, result in zip(workloads, measured, strict=True):
            for name, action in workload.extras.items():
                result.samples[name] = [timing.time_s for timing in probe(action)]

    def _probe(self, action: Action, least_calls: int = 1) -> list[Timing]:
        timings: list[Timing] = []
        while len(timings) < PROBE_CALLS:
            timings.append(self.time(action))
            spent_s = sum(timing.time_s for timing in timings)
            if len(timings) >= least_calls and self._agree(spent_s >= PROBE_S):
                break
        return timings

    def _agree(self, stop: bool) -> bool:
        return any(self._peers.all_gather(stop))


@contextmanager
def _collector_paused() -> Iterator[None]:
    """With torch loaded, one full garbage collection takes longer than most samples."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
