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

from commbench.core.case import NO_COMM
from commbench.core.results import ENQUEUE
from commbench.worker.device import Device
from commbench.worker.peers import Peers
from commbench.worker.workload import Action, Marks, Workload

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
    # How long the host took to issue it.
    host_s: float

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
    # How often the transfers were timed alone. Once that time is steady, later rounds share the
    # sample of round number `steady_comm`.
    comm_samples: int = 0
    steady_comm: int | None = None


class TimingLoop:
    def __init__(self, peers: Peers, clock: Device, report: Report) -> None:
        self._peers = peers
        self._clock = clock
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
            host_s = (time.monotonic() - arrived_s) / action.repeats
            clock.synchronize()
        return Timing(clock.seconds(start, end) / action.repeats, marks.spans(), arrived_s, host_s)

    def typical_s(self, action: Action) -> float:
        """An action's median time, the same on every rank."""
        timings = self._probe(action, WARM_PROBE_CALLS)
        by_rank = self._peers.all_gather([timing.time_s for timing in timings])
        return float(np.median(np.max(by_rank, axis=0)))

    def interleaved(self, actions: Sequence[Action], budget_s: float) -> list[list[Timing]]:
        """Each action's timings over a few rounds, with all their spans."""
        timings: list[list[Timing]] = [[] for _ in actions]
        started = time.monotonic()
        with collector_paused():
            for rounds in range(1, MAX_PROBE_ROUNDS + 1):
                for index in self._order.sample(range(len(actions)), len(actions)):
                    timings[index].append(self.time(actions[index]))
                # Whether another round would still end within the budget.
                next_end_s = (time.monotonic() - started) * (rounds + 1) / rounds
                self._done = min(rounds / WARM_PROBE_CALLS, next_end_s / budget_s, 1.0)
                if rounds >= WARM_PROBE_CALLS and self.agree(next_end_s > budget_s):
                    break
        return timings

    def announce(self, phase: str, done: float) -> None:
        """Sets what the next samples report as their progress."""
        self._phase, self._done = phase, done

    def round(self, workloads: Sequence[Workload], measured: Sequence[Measured]) -> None:
        """Adds one sample of each workload, in a shuffled order."""
        order = self._order.sample(range(len(workloads)), len(workloads))
        # With an even count, starting in forward order pairs up all cases. An odd count varies.
        first_flipped = len(order) % 2 == 1 and self._order.random() < 0.5
        last: tuple[Action, Timing] | None = None
        for position, index in enumerate(order):
            workload, mine = workloads[index], measured[index]
            samples, comm_only = mine.samples, workload.comm_only
            if mine.steady_comm is not None:
                samples["comm_s"].append(samples["comm_s"][mine.steady_comm])
                comm_only = None
            mine.comm_samples += comm_only is not None
            # The full action runs between the two that it is compared with. Alternating the order
            # cancels linear drift, and lets adjacent cases share one compute-only sample.
            actions = [
                ("comm_s", comm_only),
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
                    mine.arrivals_s.append(last[1].arrived_s)
                    if self._peers.backend.enqueues:
                        samples[ENQUEUE].append(last[1].host_s)
                prefix = "" if action is workload.full else NO_COMM
                for phase, phase_s in last[1].phases().items():
                    samples[f"{prefix}{phase}_s"].append(phase_s)

    def add_extras(self, workloads: Sequence[Workload], measured: Sequence[Measured]) -> None:
        for workload, result in zip(workloads, measured, strict=True):
            if workload.instrumented:
                result.timelines = [timing.spans for timing in self._probe(workload.instrumented)]
        # Cases may share an extra, which is then timed once.
        probe = cache(self._probe)
        for workload, result in zip(workloads, measured, strict=True):
            for name, action in workload.extras.items():
                result.samples[name] = [timing.time_s for timing in probe(action)]

    def _probe(self, action: Action, least_calls: int = 1) -> list[Timing]:
        timings: list[Timing] = []
        while len(timings) < PROBE_CALLS:
            timings.append(self.time(action))
            spent_s = sum(timing.time_s for timing in timings)
            if len(timings) >= least_calls and self.agree(spent_s >= PROBE_S):
                break
        return timings

    def agree(self, stop: bool) -> bool:
        """Whether any rank wants to stop."""
        return any(self._peers.all_gather(stop))


@contextmanager
def collector_paused() -> Iterator[None]:
    """With torch loaded, one full garbage collection takes longer than most samples."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
