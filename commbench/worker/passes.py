"""Decides how many rounds each group gets, and when.

Groups take turns, over several passes. A slow period of the machine then affects all of them, and
shows as variation between a group's passes.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from commbench.analysis.stopping import Precision, precision, steady_comm
from commbench.core.plan import MIN_ROUNDS, Sampling
from commbench.core.results import CaseResult
from commbench.worker.loop import Measured, TimingLoop, collector_paused
from commbench.worker.peers import Peers
from commbench.worker.workload import Workload

PASSES = 10
MAX_ROUNDS = 2000
# An interruption loses at most one turn.
MAX_TURN_S = 2.0
MAX_WARMUP_ROUNDS, WARMUP_BUDGET_SHARE = 10, 0.1
# After another group's turn, caches are cold. That matters only in rounds shorter than this.
REWARM_ROUNDS, REWARM_S = 3, 0.05
# After this share of the budget, results need only be good enough to decide by.
SUFFICIENT_AFTER = 0.5


@dataclass(eq=False)
class Series:
    """The rounds of one group."""

    workloads: Sequence[Workload]
    budget_s: float
    # How long its workloads have already run.
    warm_s: float = 0.0
    measured: list[Measured] = field(init=False)
    pass_rounds: list[int] = field(default_factory=list)
    # The duration of a round, which is the same on every rank.
    round_s: float | None = None
    precision: Precision = Precision.ROUGH

    def __post_init__(self) -> None:
        self.measured = [Measured() for _ in self.workloads]

    @property
    def rounds(self) -> int:
        return sum(self.pass_rounds)


@dataclass
class Passes:
    loop: TimingLoop
    peers: Peers
    sampling: Sampling
    series: Sequence[Series]
    begin_turn: Callable[[Series], None]
    # Returns the results so far, which have samples on rank 0 only.
    end_turn: Callable[[Series], Sequence[CaseResult]]
    # With --time: how long it may take, in place of the groups' own budgets.
    limit_s: float | None = None

    def run(self) -> None:
        self._started = time.monotonic()
        own_s = sum(one.budget_s for one in self.series)
        self._budget_s = own_s if self.limit_s is None else max(self.limit_s, 1e-3)
        self._scale = self._budget_s / own_s
        self._latest: Series | None = None
        with collector_paused():
            active = list(self.series)
            while active:
                for one in active:
                    self._take_turn(one)
                active = self._unfinished(active)
            if self.limit_s is None or self._elapsed_s() + self._extras_s() <= self.limit_s:
                self._add_extras()

    def _take_turn(self, series: Series) -> None:
        if series is not self._latest:
            self.begin_turn(series)
        if not series.pass_rounds:
            self._warm_up(series)
        elif series is not self._latest and self.sampling.warmup != 0:
            self._announce("measuring")
            for _ in range(min(int(REWARM_S / (series.round_s or 1)), REWARM_ROUNDS)):
                self._discard_round(series)
        self._latest, rounds, started = series, self._turn_rounds(series), time.monotonic()
        self._announce("measuring")
        for _ in range(rounds):
            self.loop.round(series.workloads, series.measured)
        round_s = (time.monotonic() - started) / rounds
        series.pass_rounds.append(rounds)
        results = self.end_turn(series)
        verdict = None
        if self.peers.rank == 0:
            is_open = self.sampling.iters is None
            has_enough = is_open and len(series.pass_rounds) >= MIN_ROUNDS
            steady = [steady_comm(one, results) if is_open else None for one in results]
            verdict = precision(results) if has_enough else Precision.ROUGH, steady
        # The longest counts, because a rank that is idle does not wait for the last round.
        rounds_s, verdicts = zip(*self.peers.all_gather((round_s, verdict)), strict=True)
        series.round_s, (level, steady) = max(rounds_s), verdicts[0]
        series.precision = Precision(level)
        for measured, index in zip(series.measured, steady, strict=True):
            measured.steady_comm = index if measured.steady_comm is None else measured.steady_comm

    def _warm_up(self, series: Series) -> None:
        self._announce("warming up")
        fixed, started = self.sampling.warmup, time.monotonic()
        allowed_s = WARMUP_BUDGET_SHARE * min(self._scale, 1) * series.budget_s - series.warm_s
        round_s = None
        for _ in range(MAX_WARMUP_ROUNDS if fixed is None else fixed):
            if fixed is None and self.loop.agree(time.monotonic() - started >= allowed_s):
                break
            round_started = time.monotonic()
            self._discard_round(series)
            round_s = time.monotonic() - round_started
        series.round_s = max(filter(None, self.peers.all_gather(round_s)), default=None)

    def _discard_round(self, series: Series) -> None:
        self.loop.round(series.workloads, [Measured() for _ in series.workloads])

    def _turn_rounds(self, series: Series) -> int:
        if series.round_s is None:
            return 1
        if (iters := self.sampling.iters) is None:
            wanted = int(self._scale * series.budget_s / PASSES / series.round_s)
            wanted = min(wanted, MAX_ROUNDS // PASSES)
        else:
            wanted = -(-(iters - series.rounds) // max(PASSES - len(series.pass_rounds), 1))
        return max(min(wanted, int(MAX_TURN_S / series.round_s)), 1)

    def _unfinished(self, active: Sequence[Series]) -> list[Series]:
        iters, passes = self.sampling.iters, len(active[0].pass_rounds)
        active = [one for one in active if one.rounds < (iters or MAX_ROUNDS)]
        active = [one for one in active if one.precision < Precision.PRECISE]
        elapsed_s = self._elapsed_s()
        next_end_s = elapsed_s + sum((one.round_s or 0) * self._turn_rounds(one) for one in active)
        if self.limit_s is not None:
            # Timelines get their time only once there are enough rounds for an interval.
            reserved_s = self._extras_s() if passes >= MIN_ROUNDS else 0
            return active if next_end_s + reserved_s <= self.limit_s else []
        if iters or passes < MIN_ROUNDS:
            return active
        is_sufficient = all(one.precision == Precision.SUFFICIENT for one in active)
        allowed_s = self._budget_s * (SUFFICIENT_AFTER if is_sufficient else 1)
        return active if next_end_s <= allowed_s else []

    def _extras_s(self) -> float:
        """Instrumented steps take about as long as a round."""
        return sum(one.round_s or 0 for one in self.series if one.workloads[0].instrumented)

    def _add_extras(self) -> None:
        self.loop.announce("finishing", 1.0)
        for one in self.series:
            self.begin_turn(one)
            self.loop.add_extras(one.workloads, one.measured)

    def _elapsed_s(self) -> float:
        return float(self.peers.all_gather(time.monotonic() - self._started)[0])

    def _announce(self, phase: str) -> None:
        by_time = (time.monotonic() - self._started) / self._budget_s
        if iters := self.sampling.iters:
            done = sum(one.rounds for one in self.series) / iters / len(self.series)
        else:
            passes = sum(len(one.pass_rounds) for one in self.series) / len(self.series)
            done = by_time if self.limit_s else min(by_time, passes / MIN_ROUNDS)
        self.loop.announce(phase, min(done, 1.0))
