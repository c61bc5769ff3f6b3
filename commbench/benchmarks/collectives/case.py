"""One collective at one message size, and its settings."""

import math
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from commbench.benchmarks.collectives.rank_groups import ALL, parse_groups, rank_groups
from commbench.core.backends import EXTRAS, JAX
from commbench.core.case import Case, Facts
from commbench.core.collective import DTYPE_ALIASES, DTYPES, OPS, Collective
from commbench.core.collectives import COLLECTIVES
from commbench.core.errors import UsageError
from commbench.core.models import ModelProfile
from commbench.core.settings import Setting, Values, list_of, one_of, stored
from commbench.core.units import MIB, NATIVE, NUMBER
from commbench.core.world import World

RING = "ring"
ALGOS = (NATIVE, RING)
ISOLATED, BACK_TO_BACK = MODES = ("isolated", "back-to-back")
# Only other tools have these: a wait after each call, a stream in one direction, half a round trip.
BLOCKING, ONE_WAY, PING_PONG = LOGGED_MODES = ("blocking", "one-way", "ping-pong")
# nccl-tests times this many operations. Large messages get fewer, to fit the bytes per sample.
OPS_PER_SAMPLE, LEAST_OPS_PER_SAMPLE = 20, 3
SAMPLE_BYTES, NCCL_SAMPLE_BYTES = 128 * MIB, 2048 * MIB
# More than a GPU's cache holds.
ROTATED_BYTES = 256 * MIB
_COMPUTE = re.compile(NUMBER + r"\s*(x|us|ms|s|[mgt]flop)")
_COMPUTE_UNITS = {
    "x": ("ratio", 1.0),
    "us": ("seconds", 1e-6),
    "ms": ("seconds", 1e-3),
    "s": ("seconds", 1.0),
    "mflop": ("flop", 1e6),
    "gflop": ("flop", 1e9),
    "tflop": ("flop", 1e12),
}


@dataclass(frozen=True, kw_only=True)
class CollectiveCase(Case):
    dtype: str | None = Setting(
        one_of(DTYPES, DTYPE_ALIASES, "TYPE"),
        f"{', '.join(DTYPES)}.",
        "float32",
        across_benchmarks=True,
        varies_with=("size_bytes",),
    ).field(None)
    op: str | None = Setting(
        one_of(OPS, {"product": "prod", "mean": "avg"}),
        f"Reduction: {', '.join(OPS)}.",
        "sum",
        label="{}",
    ).field(None)
    root: int | None = Setting(
        Values("RANK", type=int), "The root rank, counted within its group.", 0, label="root {}"
    ).field(None)
    algo: str = Setting(
        list_of(one_of(ALGOS, metavar="NAMES")),
        "native, the library's own; ring, built on send and receive and pipelined by --chunks; "
        "or native,ring.",
        NATIVE,
        label="{}",
        absent=NATIVE,
        across_benchmarks=True,
    ).field()
    mode: str = Setting(
        one_of(MODES),
        "isolated times one operation after a barrier. back-to-back times the mean of several "
        "in a row, as nccl-tests does. Default: back-to-back for collectives on NCCL, else "
        "isolated.",
        label="{}",
        always_labeled=True,
        absent=ISOLATED,
        across_benchmarks=True,
    ).field(ISOLATED)
    #: How many sets of buffers the operations of a sample take in turn.
    buffer_sets: int = stored(1, since=9, absent=1)

    groups: str | None = Setting(
        list_of(Values("GROUPS", parse_groups)),
        "Run in all groups at once, and report each: intra-node, inter-node, a number of ranks "
        "per group, all, or a list.",
        ALL,
        since=3,
        across_benchmarks=True,
        varies_with=("size_bytes", "group_index"),
    ).field(None)
    compute: str | None = Setting(
        Values("WORK", lambda flag, text: text.lower().replace(" ", "")),
        "The work for --overlap: 50ms, 4gflop, or a multiple of the whole message's transfer "
        "time. Default: 1x.",
        label="compute {}",
        across_benchmarks=True,
    ).field()

    @property
    def collective(self) -> Collective:
        return COLLECTIVES[self.benchmark]

    @property
    def is_baseline(self) -> bool:
        return self.chunking == "none"

    def transfer_key(self, facts: Facts) -> Hashable:
        return self.nominal_chunk_bytes

    @property
    def measures_exposure(self) -> bool:
        return self.compute is not None

    @property
    def is_grouped(self) -> bool:
        return self.groups is not None

    def rank_groups(self, hosts: Sequence[str]) -> list[list[int]]:
        return rank_groups(self.groups, hosts)

    def has_one_peer(self, world_size: int) -> bool:
        is_ring = self.algo == RING or self.collective.is_ring_on_gloo
        return is_ring or not self.size_bytes or super().has_one_peer(world_size)

    def sized(self, size_bytes: int, requested_bytes: int | None, backend: str) -> Self:
        case = replace(self, size_bytes=size_bytes, requested_bytes=requested_bytes)
        if self.mode != BACK_TO_BACK:
            return replace(case, ops_per_sample=1, buffer_sets=1)
        on_nccl, least_bytes = backend == "nccl", max(size_bytes, 1)
        fitting = (NCCL_SAMPLE_BYTES if on_nccl else SAMPLE_BYTES) // least_bytes
        count = min(max(fitting, LEAST_OPS_PER_SAMPLE), OPS_PER_SAMPLE)
        rotates = on_nccl and size_bytes and not self.compute
        sets = min(math.ceil(ROTATED_BYTES / least_bytes), count) if rotates else 1
        return replace(case, ops_per_sample=count, buffer_sets=sets)

    def unsized(self) -> Self:
        return replace(super().unsized(), buffer_sets=1)

    def work_s(self, transfer_s: float, flop_s: float) -> float:
        """How long the work of --compute takes at these speeds."""
        if self.compute is None:
            return 0.0
        kind, amount = parse_compute(self.compute)
        return {"seconds": amount, "ratio": amount * transfer_s, "flop": amount / flop_s}[kind]

    def second_buffer_bytes(self, world_size: int, backend: str) -> int:
        """MPI's and XLA's reductions also need one, for their result."""
        if self.collective.second_buffer == "part":
            return self.size_bytes // self.ranks_in(world_size)
        out_of_place = self.collective.reduces and backend in EXTRAS
        return self.size_bytes if self.collective.second_buffer == "full" or out_of_place else 0

    def memory_bytes(self, cases: Sequence[Self], world: World, model: ModelProfile | None) -> int:
        own_bytes = self.size_bytes + self.second_buffer_bytes(world.world_size, world.backend)
        if world.backend == JAX:
            # Each case has its own copy of the input, and keeps its last output.
            return (1 + len(cases)) * own_bytes
        reduces = self.collective.reduces
        copies = int(reduces and any(one.algo == RING for one in cases))
        if world.backend == "gloo" and self.collective.second_buffer == "part":
            # Gloo works on a copy. The allocator may still hold a chunked reduction's copies too.
            copies += 2 if reduces else 1
        return self.buffer_sets * own_bytes + copies * self.size_bytes

    def required_samples(self, is_reported: bool) -> set[str]:
        return set() if is_reported and not self.compute else super().required_samples(is_reported)

    def check_stored(self, ranks: int, is_ok: bool) -> None:
        super().check_stored(ranks, is_ok)
        if self.chunk_bytes == 0:
            raise ValueError("a size is not positive")

    @property
    def name(self) -> str:
        return f"{self.benchmark} with compute" if self.compute else self.benchmark

    @property
    def groups_name(self) -> str | None:
        kind = "" if (self.groups or "0").isdecimal() else f"{self.groups} "
        return f"{kind}groups of {self.group_size}" if self.group_size else None

    @property
    def labels(self) -> dict[str, str]:
        return super().labels | ({"groups": name} if (name := self.groups_name) else {})


def parse_compute(text: str) -> tuple[str, float]:
    """An amount of work as ("ratio" | "seconds" | "flop", amount)."""
    match = _COMPUTE.fullmatch(text)
    if not match or float(match[1]) == 0:
        raise UsageError(
            f"--compute: {text!r} is not an amount of work. Write a time (50ms), a multiple of "
            "the transfer's time (2x) or an operation count (4gflop), above zero."
        )
    kind, scale = _COMPUTE_UNITS[match[2]]
    return kind, float(match[1]) * scale
