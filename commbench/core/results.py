"""A run's raw results, as ranks report them and as files store them."""

import hashlib
import re
import secrets
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator, ValidationInfo

from commbench.core.case import Case, Facts
from commbench.core.errors import LARGE_LOST, NO_CONNECTION, Failure
from commbench.core.nccl_debug import DebugLine
from commbench.core.plan import Sampling
from commbench.core.redaction import text_redactor
from commbench.core.settings import Setting, stored, validator
from commbench.core.world import World, WorldShape

Record = TypeVar("Record", "Run", "CaseResult", Case)
Floats = NDArray[np.float64]
Status = Literal["ok", "wrong", "skipped", "failed"]
Outcome = Literal["complete", "failed", "interrupted", "unfinished"]
DIGEST_LENGTH = 16
TRANSFER_SPAN = "transfer"
PREDICTED, IMPORTED = "predicted", "imported"
# The samples of how long after the first rank each one began its timed call.
LATE = "late_s"
# The samples of how long the host took to enqueue a timed call on a GPU.
ENQUEUE = "enqueue_s"
# A log's repeats of a test are dated microseconds apart, to keep them in order.
SAME_MOMENT = timedelta(milliseconds=1)


def _as_samples(value: Any) -> Floats:
    samples = np.asarray(value, dtype=np.float64)
    if samples.ndim != 2 or not samples.size or not (np.isfinite(samples) & (samples >= 0)).all():
        raise ValueError("samples must be times in seconds, equally many from each rank")
    return samples


# One row per rank, one column per round.
Samples = Annotated[Floats, PlainValidator(_as_samples), PlainSerializer(lambda v: v.tolist())]


@dataclass(frozen=True)
class Span:
    """A phase or a transfer within instrumented step number `step`, timed from the step's start."""

    step: int
    name: str
    start_s: float
    end_s: float


def _as_facts(values: Any, info: ValidationInfo) -> Any:
    case = info.data.get("case")
    return values if isinstance(values, Facts) or not case else validator(case.facts)(values)


@dataclass(frozen=True, eq=False)
class CaseResult:
    case: Case
    # Cases with the same number were interleaved in the same rounds.
    group: int
    status: Status
    reason: str | None = None
    samples: dict[str, Samples] = field(default_factory=dict)
    # One tuple of spans per rank.
    timelines: tuple[tuple[Span, ...], ...] = ()
    facts: Annotated[Facts, PlainValidator(_as_facts), PlainSerializer(asdict)] = Facts()
    launch: int = stored(0, since=3)
    # Set after pooling: the number of rounds from each launch, in order.
    launch_rounds: tuple[int, ...] = ()
    # Set if the status is wrong or failed, or if a pair was skipped because of its link.
    failure: Failure | None = stored(since=6)
    # It has only the rounds up to an interruption, and has not been checked.
    partial: bool = stored(False, since=7)

    def __post_init__(self) -> None:
        # A case that was skipped or failed still has its benchmark's facts, all unknown.
        if type(self.facts) is Facts and self.case.facts is not Facts:
            object.__setattr__(self, "facts", self.case.facts(**vars(self.facts)))

    @property
    def broken_pair(self) -> tuple[int, ...]:
        """The two ranks whose link failed, if it is only about them. The others have their own."""
        failure = self.failure
        return failure.ranks if failure and failure.kind in (NO_CONNECTION, LARGE_LOST) else ()

    @property
    def predicted_only(self) -> bool:
        return not self.samples and self.facts.predicted_s is not None

    @property
    def has_times(self) -> bool:
        """Whether it was measured and its result was correct."""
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
    # Of a log, a host's first rank has its lines, and rank 0 those of hosts that are not listed.
    nccl_lines: tuple[DebugLine, ...] | None = stored(since=8)

    @property
    def device_model(self) -> str:
        """The device's name without the number of the GPU."""
        return re.sub(r" ?\(\w+:\w+\)$", "", self.device_name)


@dataclass(frozen=True)
class SourceFile:
    """A log or a trace, unpacked. An import recognizes by this that it has read the file before."""

    size_bytes: int
    digest: str

    @classmethod
    def of(cls, data: bytes | bytearray) -> "SourceFile":
        return cls(len(data), hashlib.sha256(data).hexdigest()[:DIGEST_LENGTH])


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """What the commands read: a benchmark's `Run`, or a `Job` or `Snapshot` of a user's job."""

    run_id: str
    started_at: datetime
    label: str | None
    command: str
    world: WorldShape
    # A job has only the ranks that were traced.
    ranks: tuple[RankInfo, ...] = field(repr=False)
    source: str = "measured"
    path: Path | None = None
    expect_bit_s: int | None = stored(since=3)
    expect_platform: str | None = stored(since=8)
    # The name of the log, or of the traces, that it was imported from.
    log: str | None = stored(since=5)
    source_files: tuple[SourceFile, ...] | None = stored(since=9)
    # Set if `started_at` is only a file's modification time, which copying changes.
    undated: bool = stored(False, since=9)

    @property
    def name(self) -> str:
        """In a sentence."""
        return self.log or f"run {self.run_id}"

    @property
    def hosts(self) -> list[str]:
        """Empty where a log does not name them."""
        return list(dict.fromkeys(rank.host for rank in self.ranks if rank.host))

    @property
    def debug_lines(self) -> Sequence[DebugLine]:
        return [line for rank in self.ranks for line in rank.nccl_lines or ()]

    @property
    def is_imported(self) -> bool:
        return self.source == IMPORTED

    @property
    def order(self) -> tuple[object, ...]:
        """Oldest first. Undated runs come before the rest, in an order that copying keeps."""
        digests = [one.digest for one in self.source_files or ()]
        return (
            (0, self.log or "", digests, self.started_at) if self.undated else (1, self.started_at)
        )

    def shares_log_with(self, other: "Result") -> bool:
        """Before format 9, a log was known only by its name and its file's time."""
        if self.source_files or other.source_files or not self.log:
            return bool(self.source_files) and self.source_files == other.source_files
        return self.log == other.log and abs(self.started_at - other.started_at) < SAME_MOMENT

    def is_known_after(self, other: "Result") -> bool:
        are_comparable = not (self.undated or other.undated) or self.shares_log_with(other)
        return are_comparable and self.started_at > other.started_at


@dataclass(frozen=True, eq=False, kw_only=True)
class Run(Result):
    world: World
    sampling: Sampling
    planned_cases: int
    results: tuple[CaseResult, ...] = field(default=(), repr=False)
    outcome: Outcome = "unfinished"
    outcome_reason: str | None = None
    outcome_failure: Failure | None = stored(since=6)
    statistic: str = "median-of-slowest-rank"
    env: dict[str, str] = field(default_factory=dict, metadata={Setting: Setting(None, since=3)})
    suite: str | None = stored(since=3)
    suite_id: str | None = stored(since=3)
    # From the start of the command, or the end of the previous run, until the last check.
    elapsed_s: float | None = stored(since=7)

    @property
    def ran_alone(self) -> bool:
        """Whether its ranks failed to join each other."""
        return self.outcome_failure is not None and self.outcome_failure.kind == "ranks-alone"

    @property
    def finished_cases(self) -> set[Case]:
        """Those that finished in every launch."""
        counts = Counter(r.case for r in self.results if r.status != "failed" and not r.partial)
        ended = {case for case, count in counts.items() if count >= self.sampling.launches}
        return ended - {one.case for one in self.results if one.broken_pair}

    def groups_of(self, case: Case) -> list[list[int]]:
        return case.rank_groups([rank.host for rank in self.ranks])

    def groups_in(self, result: CaseResult) -> dict[int, list[int]]:
        """By index, the groups that a result is about. A broken pair is idle beside the others."""
        groups = enumerate(self.groups_of(result.case))
        if result.broken_pair:
            return {index: own for index, own in groups if tuple(own) == result.broken_pair}
        return {index: own for index, own in groups if (result.case, *own) not in self._broken}

    @cached_property
    def _broken(self) -> set[tuple[object, ...]]:
        return {(one.case, *one.broken_pair) for one in self.results if one.broken_pair}

    def source_of(self, result: CaseResult) -> str:
        return PREDICTED if result.predicted_only else self.source


def runs_among(results: Iterable[Result]) -> list[Run]:
    return [one for one in results if isinstance(one, Run)]


def superseded(results: Iterable[CaseResult]) -> tuple[CaseResult, ...]:
    """A later result of the same case and launch takes the place of a partial one."""
    kept: list[CaseResult | None] = []
    partial_at: dict[tuple[Case, int], int] = {}
    for result in results:
        if (index := partial_at.pop((result.case, result.launch), None)) is not None:
            kept[index] = None
        if result.partial:
            partial_at[result.case, result.launch] = len(kept)
        kept.append(result)
    return tuple(sorted(filter(None, kept), key=lambda one: (one.launch, one.group)))


def redacted(record: Record) -> Record:
    """With no secret and no private path in its own texts. A label is meant to be shown."""
    texts = {k: v for k, v in vars(record).items() if type(v) is str and k != "label"}
    redact = text_redactor()
    changes: dict[str, Any] = {k: redact(v) for k, v in texts.items() if redact(v) != v}
    return replace(record, **changes) if changes else record


def redacted_result(result: CaseResult) -> CaseResult:
    result = redacted(result) if result.reason else result
    return replace(result, case=redacted(result.case)) if result.case.user_code else result


def redacted_run(run: Run) -> Run:
    return replace(redacted(run), results=tuple(map(redacted_result, run.results)))


def new_id(started_at: datetime) -> str:
    return f"{started_at:%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
