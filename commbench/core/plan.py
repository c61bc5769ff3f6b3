"""A plan: everything about a run that is settled before any rank starts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from commbench.core.collectives import KNOWN_COLLECTIVES
from commbench.core.models import ModelProfile
from commbench.core.units import KIB, MIB, NATIVE, link_bit_s, parse_compute

DDP_STEP, TUNE = "ddp-step", "tune"
FSDP_STEP, STEP_3D, PS_STEP, EMBEDDING_STEP = "fsdp-step", "3d-step", "ps-step", "embedding-step"
DDP_BENCHMARKS = (DDP_STEP, TUNE)
# The ways to split a step other than DDP's.
STRATEGIES = (FSDP_STEP, STEP_3D, PS_STEP, EMBEDDING_STEP)
STEP_BENCHMARKS = (*DDP_BENCHMARKS, *STRATEGIES)
STRATEGY_SETTINGS = (
    *("layers_per_group", "zero", "shard_size", "offload", "recompute"),
    *("tp", "pp", "schedule", "interleave", "microbatches", "sequence_parallel"),
    *("servers", "host_sum"),
    *("sharding", "tables", "rows", "dim", "lookups", "forward_only"),
)
DEFAULT_FIRST_BUCKET_BYTES, DEFAULT_BUCKET_BYTES = MIB, 25 * MIB
# Gives one bucket per tensor, as 0 would; but torch 2.11 refuses 0.
ONE_BYTE_CAP_MB = 1e-6
# The fewest samples that have a distribution-free 95% interval.
MIN_ROUNDS = 6
# How many of its simulation's picks `tune` times beside the default.
TUNE_PICKS = 3

# A size in bytes, uneven bucket caps, "none" or "default".
Chunk = int | tuple[int, ...] | str


@dataclass(frozen=True)
class Case:
    """One thing to measure. Settings that do not apply to the benchmark are None."""

    benchmark: str
    link: str
    size_bytes: int
    dtype: str | None
    chunking: str = "none"
    chunk_bytes: int | None = None
    requested_bytes: int | None = None
    op: str | None = None
    root: int | None = None
    algo: str = "native"
    mode: str = "isolated"
    ops_per_sample: int = 1
    compute: str | None = None
    model: str | None = None
    batch: int | None = None
    seq: int | None = None
    precision: str | None = None
    optimizer: str | None = None
    accumulate: int | None = None
    compress: str | None = None
    bucket_view: bool | None = None
    static_graph: bool | None = None
    find_unused: bool | None = None
    uneven_bytes: tuple[int, ...] | None = None
    # How the ranks are split, as --groups gives it, and how many that puts in a group.
    groups: str | None = None
    group_size: int | None = None
    # Set once a result has been taken apart, to report on one of those groups.
    group_index: int | None = None
    # Of `pairs`: whether hosts or ranks meet, and in which round.
    between: str | None = None
    pair_round: int | None = None
    # nccl-tests times each size both ways.
    in_place: bool | None = None
    # The strategies' settings, under their flags' names.
    layers_per_group: int | None = None
    zero: int | None = None
    shard_size: int | None = None
    offload: bool | None = None
    recompute: str | None = None
    tp: int | None = None
    pp: int | None = None
    schedule: str | None = None
    interleave: int | None = None
    microbatches: int | None = None
    sequence_parallel: bool | None = None
    servers: int | None = None
    host_sum: bool | None = None
    sharding: str | None = None
    tables: int | None = None
    rows: int | None = None
    dim: int | None = None
    lookups: int | None = None
    forward_only: bool | None = None

    @property
    def emulated(self) -> bool:
        return self.link != NATIVE

    @property
    def is_step(self) -> bool:
        return self.model is not None

    @property
    def is_ddp(self) -> bool:
        return self.benchmark in DDP_BENCHMARKS

    @property
    def is_strategy(self) -> bool:
        return self.benchmark in STRATEGIES

    @property
    def is_grouped(self) -> bool:
        """Whether each of several groups of ranks gets figures of its own."""
        return self.groups is not None or self.between is not None

    @property
    def is_pipelined(self) -> bool:
        return (self.pp or 1) > 1

    @property
    def compressed(self) -> bool:
        return self.compress not in (None, "none")

    @property
    def measures_exposure(self) -> bool:
        """Whether it is also timed with communication off."""
        return self.benchmark == DDP_STEP or self.is_strategy or self.compute is not None

    @property
    def measures_overlap(self) -> bool:
        """Whether its transfers are timed alone as well."""
        return self.measures_exposure and not self.is_pipelined

    @property
    def ideal_bubble(self) -> float | None:
        """Idle over busy time with equal stages and transfers that take no time."""
        if not (self.pp and self.is_pipelined):
            return None
        return (self.pp - 1) / ((self.interleave or 1) * (self.microbatches or 1))

    @property
    def nominal_chunk_bytes(self) -> int:
        """Where the case lies on an axis of chunk sizes."""
        if self.chunk_bytes is not None:
            return self.chunk_bytes
        if self.uneven_bytes:
            return max(self.uneven_bytes)
        if self.chunking == "default":
            return DEFAULT_BUCKET_BYTES
        return self.size_bytes // (self.servers or 1)

    @property
    def bucket_cap_mb(self) -> float | tuple[float, ...] | None:
        """The argument of DistributedDataParallel that this case stands for."""
        if not self.is_ddp or self.chunking == "default":
            return None
        if self.uneven_bytes:
            return tuple(map(_cap_mb, self.uneven_bytes))
        if self.chunk_bytes is None:
            return float(self.size_bytes // MIB + 1)
        return _cap_mb(self.chunk_bytes)

    @property
    def chunk(self) -> Chunk:
        return self.uneven_bytes or self.chunking if self.chunk_bytes is None else self.chunk_bytes

    def ranks_in(self, world_size: int) -> int:
        """How many ranks take part in one collective."""
        return self.group_size or world_size

    def replicas(self, world_size: int) -> int:
        """How many ranks, or sets of ranks, have a batch of their own."""
        return (world_size - (self.servers or 0)) // ((self.tp or 1) * (self.pp or 1))

    def global_batch(self, world_size: int) -> int | None:
        return self.batch and self.batch * (self.accumulate or 1) * self.replicas(world_size)

    def chunked(self, chunk: Chunk) -> Case:
        whole = replace(self, chunk_bytes=None, uneven_bytes=None)
        if isinstance(chunk, str):
            return replace(whole, chunking=chunk)
        if isinstance(chunk, tuple):
            return replace(whole, chunking="uneven", uneven_bytes=chunk)
        return replace(whole, chunking="fixed", chunk_bytes=chunk)

    def unchunked(self) -> Case:
        """What the cases of one chunk sweep have in common. A strategy sweeps its own choice."""
        whole = self.chunked("none")
        if not self.is_strategy:
            return whole
        return replace(whole, layers_per_group=None, schedule=None, interleave=None, sharding=None)

    def of_all_groups(self) -> Case:
        """The case as it ran, before its result was taken apart by group."""
        return replace(self, group_index=None)

    def as_asked(self) -> Case:
        """The caps that `tune` picks are part of its answer, and may differ from run to run."""
        return self.unchunked() if self.benchmark == TUNE else self

    def unsized(self) -> Case:
        """What the cases of one sweep over message sizes have in common."""
        return replace(self, size_bytes=0, requested_bytes=None, ops_per_sample=1)

    def bus_factor(self, world_size: int) -> float:
        collective = KNOWN_COLLECTIVES["allreduce" if self.is_step else self.benchmark]
        return collective.bus_factor(self.ranks_in(world_size))

    def wire_s(self, world_size: int) -> float:
        """The least time that the message takes on an emulated link; 0 on the native one."""
        rate_bit_s = link_bit_s(self.link)
        if rate_bit_s is None:
            return 0.0
        return 8 * self.size_bytes * self.bus_factor(world_size) / rate_bit_s

    def least_transfer_s(self, world_size: int) -> float:
        """What an emulated link surely costs. Some steps send far less than their gradients."""
        return 0.0 if self.compressed or self.is_strategy else self.wire_s(world_size)

    def work_s(self, transfer_s: float, flop_s: float) -> float:
        """How long the work of --compute lasts, at these speeds."""
        if self.compute is None:
            return 0.0
        kind, amount = parse_compute(self.compute)
        return {"seconds": amount, "ratio": amount * transfer_s, "flop": amount / flop_s}[kind]


def _cap_mb(cap_bytes: int) -> float:
    """A number that DDP turns back into `cap_bytes`: 0.1 for what 0.1M was rounded to."""
    if cap_bytes % KIB == 0:
        return cap_bytes / MIB or ONE_BYTE_CAP_MB
    rounded = (round((cap_bytes + 0.5) / MIB, digits) for digits in range(8))
    return next((mb for mb in rounded if int(mb * MIB) == cap_bytes), cap_bytes / MIB)


@dataclass(frozen=True)
class Group:
    """Cases that differ only in chunking or algorithm. They take turns, so drift hits all."""

    cases: tuple[Case, ...]
    budget_s: float
    # A rough guess, for the progress bar and the limit on a run's length.
    expected_s: float

    def only(self, cases: Sequence[Case]) -> Group:
        share = len(cases) / len(self.cases)
        return Group(tuple(cases), share * self.budget_s, share * self.expected_s)


@dataclass(frozen=True)
class World:
    """The ranks to run on."""

    backend: str
    device: str
    world_size: int
    pin: bool
    threads: int
    # What started the ranks; None where commbench did.
    launcher: str | None = None


@dataclass(frozen=True)
class Sampling:
    """Fixed counts of rounds; None leaves the count to the timing loop."""

    iters: int | None
    warmup: int | None
    timeout_s: float
    # How often the whole plan runs, each time on new processes.
    launches: int = 1

    @property
    def counts(self) -> tuple[int | None, int | None, int]:
        """All that bears on the figures."""
        return self.iters, self.warmup, self.launches


@dataclass(frozen=True)
class Inspection:
    """Asks one process to build a model and take a step, since a plan needs its size."""

    world: World
    sampling: Sampling
    name: str
    batch: int | None
    seq: int | None
    precision: str


@dataclass(frozen=True)
class Plan:
    world: World
    sampling: Sampling
    groups: tuple[Group, ...]
    label: str | None
    command: str
    notes: tuple[str, ...]
    model: ModelProfile | None = None
    # Variables that a suite sets in the ranks.
    env: dict[str, str] = field(default_factory=dict)
    expect_bit_s: int | None = None
    suite: str | None = None
    # Shared by the runs of one pass through a suite, resumed or not.
    suite_id: str | None = None
    # Its cases have failed before.
    is_retry: bool = False

    @property
    def cases(self) -> list[Case]:
        return [case for group in self.groups for case in group.cases]

    @property
    def expected_s(self) -> float:
        return sum(group.expected_s for group in self.groups)

    @property
    def benchmark(self) -> str:
        return self.groups[0].cases[0].benchmark
