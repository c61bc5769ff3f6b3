"""The record of a traced job. Every figure about a job is derived from it on reading.

A rank's times are seconds since the first event of its trace, on its own clock.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Literal

import numpy as np
from pydantic import PlainValidator

from commbench.core.collective import DTYPES
from commbench.core.results import Floats, Result
from commbench.core.units import NATIVE
from commbench.jobs.intervals import as_intervals
from commbench.jobs.totals import Totals
from commbench.tuning.buckets import Gradient, Layout

PROFILE, UNKNOWN = "profile", "unknown"
# The kinds of work.
COMPUTE, LOADER = "compute", "data loader"
ELEMENT_BYTES = {name: one.size_bytes for name, one in DTYPES.items()}
ELEMENT_BYTES |= {"int16": 2, "bool": 1, "float8": 1, "complex64": 8}
# What a set of traces can lack. `rank_rows.py` has a sentence for each.
Gap = Literal[
    "host-events",
    "comm-kernels",
    "steps",
    "shapes",
    "subgroups",
    "rank-numbers",
    "uneven-steps",
    "gradient-shapes",
    "bucket-order",
    "groups",
    "step-marks",
]


@dataclass(frozen=True)
class TracedGroup:
    """What a trace does not say is None or empty."""

    name: str | None = None
    size: int | None = None
    members: tuple[int, ...] = ()
    description: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Step:
    """A step ends when the host has left it and the device has finished its work."""

    start_s: float
    end_s: float


@dataclass(frozen=True, eq=False, slots=True)
class Call:
    """One rank's part in a collective."""

    start_s: float
    end_s: float
    # When the host started it, and in which step. None if that was before the trace began.
    launch_s: float | None
    step: int | None
    operation: str = UNKNOWN
    dtype: str | None = None
    elements: int | None = None
    # Whether `elements` is one rank's part of the full buffer.
    is_shard: bool = False
    group: TracedGroup = TracedGroup()

    @property
    def time_s(self) -> float:
        return self.end_s - self.start_s

    def size_bytes(self, group_size: int | None) -> int | None:
        """Of the full buffer."""
        if self.elements is None or self.dtype is None or (self.is_shard and not group_size):
            return None
        parts = group_size if self.is_shard and group_size else 1
        return self.elements * ELEMENT_BYTES[self.dtype] * parts


@dataclass(frozen=True)
class BackwardPass:
    step: int
    # For each bucket, the index of its all-reduce among the rank's calls.
    calls: tuple[int, ...]
    # When each gradient was ready, from the step's start.
    ready_s: tuple[float, ...]
    # By how much starting one all-reduce delays the pass.
    launch_s: float


@dataclass(frozen=True)
class Ddp:
    # Of the last step: the buckets' sizes if they are known, and how many passes sent them.
    bucket_bytes: tuple[int, ...] | None
    synced_passes: int
    # These are empty unless the gradients add up to the buckets, and a step sends them once.
    gradients: tuple[Gradient, ...] = ()
    layout: Layout = ()
    passes: tuple[BackwardPass, ...] = ()


@dataclass(frozen=True, eq=False)
class RankRecord:
    # Since the Unix epoch, if the trace has a base time or is of the old format.
    origin_s: float
    steps: tuple[Step, ...]
    # In the order of their starts.
    calls: tuple[Call, ...]
    # For each kind, sorted intervals. Kernels that touch or overlap are merged.
    work: dict[str, Annotated[Floats, PlainValidator(np.asarray)]]
    ddp: Ddp | None

    @cached_property
    def windows(self) -> Floats:
        """The steps, as intervals."""
        return as_intervals((step.start_s, step.end_s) for step in self.steps)

    @cached_property
    def steps_s(self) -> Floats:
        return np.diff(self.windows)[:, 0]


@dataclass(frozen=True, eq=False, kw_only=True)
class Job(Result):
    trace_gaps: tuple[Gap, ...]
    # Only `profile` knows these. The last is a step's time before it started the profiler.
    link: str = NATIVE
    pin: bool | None = None
    threads: int | None = None
    unprofiled_s: float | None = None
    groups: tuple[TracedGroup, ...] = field(default=(), repr=False)
    # By rank, in order.
    records: dict[int, RankRecord] = field(default_factory=dict, repr=False)
    # A result of format 8 has these in place of groups and records.
    totals: Totals | None = field(default=None, repr=False)

    @cached_property
    def steps(self) -> int:
        """The number that every rank has."""
        if self.totals:
            return int(self.totals.step_times["time_s"].shape[1])
        return min(len(one.steps) for one in self.records.values())

    @property
    def has_all_ranks(self) -> bool:
        return len(self.ranks) == self.world.world_size

    @cached_property
    def has_subgroups(self) -> bool:
        return any(0 < len(one.members) < self.world.world_size for one in self.groups)

    @property
    def ddp(self) -> Ddp | None:
        """The first rank's."""
        if totals := self.totals:
            return Ddp(totals.bucket_bytes, totals.synced_passes) if totals.synced_passes else None
        return next(iter(self.records.values())).ddp
