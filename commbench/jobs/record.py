"""The record of a traced job. Every figure about a job is derived from it on reading.

A rank's times are seconds since the first event of its trace, on its own clock.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Literal, Self, get_args

import numpy as np
from pydantic import PlainValidator

from commbench.core.collective import DTYPES
from commbench.core.results import Floats, Result
from commbench.core.units import NATIVE
from commbench.jobs.intervals import as_intervals
from commbench.jobs.totals import Totals
from commbench.tuning.buckets import Gradient, Layout

PROFILE, UNKNOWN, SENDRECV = "profile", "unknown", "sendrecv"
# The kinds of work.
COMPUTE, LOADER, COPY, GARBAGE = "compute", "data loader", "memory copy", "garbage collection"
# The GPU is idle although a kernel has been launched.
QUEUED = "queued"
# No compute runs, but the host is busy, and so it is not waiting for a call.
HOST_BUSY = "host busy"
Phase = Literal["forward", "backward", "optimizer"]
PHASES: tuple[Phase, ...] = get_args(Phase)
WORK_KINDS = (COMPUTE, LOADER, COPY, GARBAGE, QUEUED, HOST_BUSY, *PHASES)
Role = Literal["dp", "fsdp", "tp", "pp", "ep", "cp"]
DDP, FSDP1, FSDP2 = "DDP", "FSDP1", "FSDP2"
# In place of a peer's rank.
ANY_PEER = -1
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
    "graph-sizes",
    "gpu-events-end",
    "partial-step",
    "other-threads",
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
    # The job's own under `profile`, and otherwise the profiler's or a count from 1.
    number: int
    # Whether a gradient scaler skipped the optimizer.
    skipped_update: bool = False
    # In a GPU job, the time that the host worked and did not wait for the GPU.
    host_s: float = 0.0


@dataclass(frozen=True)
class CommKernel:
    """A kernel that counts as communication, and why."""

    name: str
    evidence: str
    also_computes: bool = False


@dataclass(frozen=True)
class UnknownKernel:
    name: str
    # Of the first rank's steps.
    share: float


@dataclass(frozen=True, eq=False, slots=True)
class Call:
    """One rank's part in a collective, or its sends and receives that were issued together."""

    start_s: float
    end_s: float
    # When the host started it, and the index of that step.
    launch_s: float
    step: int
    # When the compute that was launched before it had finished. It may then queue behind calls.
    ready_s: float
    operation: str = UNKNOWN
    dtype: str | None = None
    elements: int | None = None
    # Whether `elements` is one rank's part of the full buffer.
    is_shard: bool = False
    group: TracedGroup = TracedGroup()
    # None for a call that Gloo ran on the host.
    kernel: str | None = None
    # Its number among its group's collectives, which is the same on all ranks.
    sequence: int | None = None
    # What the code that made the call shows. `roles.py` adds what its group shows.
    role: Role | None = None
    # Such as DDP or FSDP2. None for the script's own call, or where the trace does not say.
    library: str | None = None
    phase: Phase | None = None
    # How many backward passes of the same optimizer step come before its own, and after.
    passes_before: int = 0
    passes_after: int = 0
    module: str | None = None
    call_site: str | None = None
    # The peers of its sends and of its receives.
    sends_to: tuple[int, ...] = ()
    receives_from: tuple[int, ...] = ()
    # The split sizes of an all-to-all, for each rank of the group.
    sent_splits: tuple[int, ...] = ()
    received_splits: tuple[int, ...] = ()
    # On a CPU, the compute that only copies its data into its buffer, or out of it.
    packing_s: float = 0.0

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
    # Of the last step: the buckets of all models if their sizes are known, and how many backward
    # passes sent gradients for one optimizer step.
    bucket_bytes: tuple[int, ...] | None
    synced_passes: int
    # These are empty unless the gradients add up to the buckets, and a step sends them once.
    gradients: tuple[Gradient, ...] = ()
    layout: Layout = ()
    passes: tuple[BackwardPass, ...] = ()
    # The gradients of its last backward pass.
    gradient_count: int | None = None


@dataclass(frozen=True, eq=False)
class RankRecord:
    # Since the Unix epoch, if the trace has a base time or is of the old format.
    origin_s: float
    steps: tuple[Step, ...]
    # In the order of their starts.
    calls: tuple[Call, ...]
    # For each kind, sorted intervals. Kernels that touch or overlap are merged. A phase lasts
    # until the device has finished what the host launched in it.
    work: dict[str, Annotated[Floats, PlainValidator(np.asarray)]]
    ddp: Ddp | None

    def with_calls(self, calls: Sequence[Call]) -> Self:
        """They must include DDP's, which are known by their places."""
        places, ddp = {call: place for place, call in enumerate(calls)}, self.ddp
        if ddp:
            moved = (tuple(places[self.calls[n]] for n in one.calls) for one in ddp.passes)
            passes = (replace(one, calls=new) for one, new in zip(ddp.passes, moved, strict=True))
            ddp = replace(ddp, passes=tuple(passes))
        return replace(self, calls=tuple(calls), ddp=ddp)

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
    # Of an inference server: prefill, decode or mixed. Each kind is a job of its own.
    step_kind: str | None = None
    comm_kernels: tuple[CommKernel, ...] = ()
    # The most suspect kernels that are not known to compute or to communicate.
    unknown_kernels: tuple[UnknownKernel, ...] = ()
    # Only `profile` knows these. The last are the steps before the traced ones, with 0 for one that
    # could not be timed.
    link: str = NATIVE
    pin: bool | None = None
    threads: int | None = None
    untraced_s: tuple[float, ...] = ()
    # With --keep-running, the steps after the traced ones.
    later_s: tuple[float, ...] = ()
    # Shared by the jobs of one `profile --launches`.
    series: str | None = None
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

    @property
    def name(self) -> str:
        return f"the {self.step_kind} steps of {super().name}" if self.step_kind else super().name

    def is_on_host(self, call: Call) -> bool:
        """Whether it is a Gloo call of a job whose GPUs communicate in another way."""
        return call.kernel is None and self.world.backend != "gloo"

    @property
    def ddp(self) -> Ddp | None:
        """The first rank's."""
        if totals := self.totals:
            return Ddp(totals.bucket_bytes, totals.synced_passes) if totals.synced_passes else None
        return next(iter(self.records.values())).ddp
