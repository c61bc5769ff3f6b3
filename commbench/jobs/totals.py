"""The sums over a job's record that its rows are made of. Format 8 stored only these."""

from dataclasses import dataclass

from commbench.core.case import Chunk
from commbench.core.results import Samples, Span
from commbench.text.numbers import format_bytes


@dataclass(frozen=True)
class CallKind:
    operation: str
    size_bytes: int | None
    dtype: str | None
    # The size of its process group, and the ranks unless they are all of the job's or unknown.
    group_size: int | None
    members: tuple[int, ...] | None

    @property
    def name(self) -> str:
        size = f" of {format_bytes(self.size_bytes)}" if self.size_bytes else ""
        return f"{self.operation}{size}"


@dataclass(frozen=True)
class Purpose:
    """What tells apart calls of one kind. A result of format 8 has none of it."""

    role: str | None = None
    phase: str | None = None
    call_site: str | None = None
    # Set unless it is one of NCCL's, or the call ran on the host.
    kernel: str | None = None
    on_host: bool = False


@dataclass(frozen=True)
class Imbalance:
    """Of an all-to-all: the rank that sends or receives most, and its share of all data."""

    rank: int
    share: float
    # Its amount divided by the ranks' mean.
    ratio: float


@dataclass(frozen=True)
class CallTotal:
    kind: CallKind
    # Per rank, in all steps.
    calls: int
    # Means per call, over the traced ranks.
    time_s: float
    wait_s: float | None
    transfer_s: float | None
    # The fraction of a transfer during which compute ran.
    concurrent_share: float
    purpose: Purpose = Purpose()
    modules: tuple[str, ...] = ()
    imbalance: Imbalance | None = None


@dataclass(frozen=True)
class PredictedCap:
    cap: Chunk
    # Whether it gives the job's own buckets.
    in_use: bool
    bucket_bytes: tuple[int, ...]
    step_s: float
    overlap: float


@dataclass(frozen=True, eq=False)
class Totals:
    # A row for each rank, and a column for each step.
    step_times: dict[str, Samples]
    timelines: tuple[tuple[Span, ...], ...]
    calls: tuple[CallTotal, ...]
    caps: tuple[PredictedCap, ...]
    bucket_bytes: tuple[int, ...] | None
    synced_passes: int | None
