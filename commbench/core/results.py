"""A run's raw results, as ranks report them and as files hold them."""

from __future__ import annotations

import re
import secrets
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator

from commbench.benchmarks.pairs.spec import round_pairs
from commbench.core.plan import Case, Sampling, World
from commbench.core.rank_groups import rank_groups

Floats = NDArray[np.float64]
Status = Literal["ok", "wrong", "skipped", "failed"]
Outcome = Literal["complete", "failed", "interrupted", "unfinished"]
TRANSFER_SPAN = "transfer"
PREDICTED, IMPORTED = "predicted", "imported"
# The samples of how long after the first rank each one began its timed call.
LATE = "late_s"
PIPELINE_PHASES = ("forward_s", "backward_s", "idle_s")
# Comes before the name of a phase of the step with communication off.
SILENT = "silent_"


def _as_samples(value: Any) -> Floats:
    samples = np.asarray(value, dtype=np.float64)
    if samples.ndim != 2 or not samples.size or not (np.isfinite(samples) & (samples >= 0)).all():
        raise ValueError("samples must be times in seconds, equally many from each rank")
    return samples


# One row a rank, one column a round.
Samples = Annotated[Floats, PlainValidator(_as_samples), PlainSerializer(np.ndarray.tolist)]


@dataclass(frozen=True)
class Span:
    """A phase or a transfer within instrumented step number `step`, timed from the step's start."""

    step: int
    name: str
    start_s: float
    end_s: float


@dataclass(frozen=True)
class Traffic:
    """One rank's calls of one collective in a step."""

    collective: str
    calls: int
    # What leaves the rank if the library's algorithm wastes nothing.
    sent_bytes: int


@dataclass(frozen=True)
class Facts:
    """What was found out about a case, beside its times."""

    params: int | None = None
    bucket_bytes: tuple[int, ...] | None = None
    compute_flop: float | None = None
    steal_share: float | None = None
    wire_bytes: int | None = None
    # From `tune`: its estimate of the step, and two of the measured costs behind it.
    predicted_s: float | None = None
    compute_loss: float | None = None
    transfer_slowdown: float | None = None
    # All of those costs, as JSON, on the default's case.
    step_costs: str | None = None
    # How far off the comparison of two hosts' clocks may be, in the samples of LATE.
    clock_error_s: float | None = None
    # Of a step: each rank's peak of live tensors, and the traffic of the rank that sends most.
    memory_bytes: tuple[int, ...] | None = None
    traffic: tuple[Traffic, ...] | None = None
    # From a log, which has no samples: the time that it printed, and whether its tool checked.
    reported_s: float | None = None
    checked: bool | None = None


@dataclass(frozen=True, eq=False)
class CaseResult:
    case: Case
    # Cases with the same number took turns in the same rounds.
    group: int
    status: Status
    reason: str | None = None
    samples: dict[str, Samples] = field(default_factory=dict)
    # One tuple of spans a rank.
    timelines: tuple[tuple[Span, ...], ...] = ()
    facts: Facts = Facts()
    launch: int = 0
    # Set once launches have been pooled: how many of the rounds, in order, each one gave.
    launch_rounds: tuple[int, ...] = ()

    @property
    def predicted_only(self) -> bool:
        return not self.samples and self.facts.predicted_s is not None

    @property
    def has_times(self) -> bool:
        """Whether it was measured, and gave the right answer."""
        return self.status == "ok" and not self.predicted_only


@dataclass(frozen=True)
class RankInfo:
    rank: int
    host: str
    device_name: str
    interface: str | None
    cores: tuple[int, ...] | None
    scheduler: str | None
    versions: dict[str, str]
    environment: dict[str, str]

    @property
    def device_model(self) -> str:
        """The device's name without the number of the GPU."""
        return re.sub(r" ?\(\w+:\w+\)$", "", self.device_name)


@dataclass(frozen=True, eq=False)
class Run:
    run_id: str
    started_at: datetime
    label: str | None
    command: str
    world: World
    sampling: Sampling
    planned_cases: int
    ranks: tuple[RankInfo, ...] = field(repr=False)
    results: tuple[CaseResult, ...] = field(default=(), repr=False)
    outcome: Outcome = "unfinished"
    outcome_reason: str | None = None
    source: str = "measured"
    statistic: str = "median-of-slowest-rank"
    path: Path | None = None
    env: dict[str, str] = field(default_factory=dict)
    expect_bit_s: int | None = None
    suite: str | None = None
    suite_id: str | None = None
    # The name of the log that it was imported from.
    log: str | None = None

    @property
    def hosts(self) -> list[str]:
        """Empty where a log does not name them."""
        return list(dict.fromkeys(rank.host for rank in self.ranks if rank.host))

    @property
    def has_pairs(self) -> bool:
        return any(result.case.between for result in self.results)

    @property
    def is_imported(self) -> bool:
        return self.source == IMPORTED

    @property
    def finished_cases(self) -> set[Case]:
        """Those that every launch got through."""
        counts = Counter(result.case for result in self.results if result.status != "failed")
        return {case for case, count in counts.items() if count >= self.sampling.launches}

    def groups_of(self, case: Case) -> list[list[int]]:
        hosts = [rank.host for rank in self.ranks]
        if case.between:
            return round_pairs(case.between, case.pair_round or 0, hosts)
        return rank_groups(case.groups, hosts)

    def source_of(self, result: CaseResult) -> str:
        return PREDICTED if result.predicted_only else self.source


def new_id(started_at: datetime) -> str:
    return f"{started_at:%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
