"""The ddp-step command: DDP's settings, and the sweep over bucket caps."""

import math
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from typing import Self

from commbench.benchmarks.steps.spec import (
    ACCUMULATE,
    COMPILE,
    COMPILE_HINT,
    OPTIMIZER,
    OPTIMIZER_STATES,
    PANEL,
    STEP_OPTIONS,
    StepCase,
    StepFacts,
    StepPlanner,
)
from commbench.core.benchmark import Benchmark
from commbench.core.case import Case, Chunk, Facts
from commbench.core.chunks import CHUNKS, parse_chunks, powers_of_four
from commbench.core.errors import UsageError, choose
from commbench.core.models import ModelProfile
from commbench.core.plan import World
from commbench.core.settings import FLOAT_LIST, SWITCH, Setting, Values, integer, list_of, stored
from commbench.core.units import KIB, MIB, Listed, split_list
from commbench.host.machine import torch_source
from commbench.text.numbers import format_bytes
from commbench.text.wording import counted

DEFAULT_FIRST_BUCKET_BYTES, DEFAULT_BUCKET_BYTES = MIB, 25 * MIB
# Gives one bucket per tensor, as 0 would; but torch 2.11 refuses 0.
ONE_BYTE_CAP_MB = 1e-6
POWER_SGD = "powersgd"
COMPRESSIONS = ("none", "fp16", "bf16", POWER_SGD)

_PANEL = "Other DDP settings (ddp-step sweeps a list)"
_setting = partial(Setting, panel=_PANEL, since=2)


def _parse_compression(flag: str, text: str) -> str:
    name, colon, rank = text.partition(":")
    name = choose(flag, name, COMPRESSIONS, {"float16": "fp16", "bfloat16": "bf16", "off": "none"})
    if colon and name != POWER_SGD:
        raise UsageError(f"{flag}: only powersgd takes a rank, as in powersgd:4; not {text!r}.")
    count = integer().parse(f"{flag}: the rank", rank) if colon else 1
    return name if count == 1 else f"{name}:{count}"


def _parse_caps_mb(flag: str, listed: Listed) -> list[Chunk]:
    # A number with no unit after it, unless it is a range's factor.
    bare = re.compile(r"(?:^|(?<=[/+])|(?<=\.\.))\s*([0-9]*\.?[0-9]+)\s*(?=$|/|:|\.\.)")
    return parse_chunks(flag, [bare.sub(r"\1m", item) for item in split_list(flag, listed)])


def power_sgd_rank(compress: str | None) -> int | None:
    """The rank of PowerSGD's approximation; None for any other compression."""
    name, _, rank = (compress or "").partition(":")
    return int(rank or 1) if name == POWER_SGD else None


def awaits_each_bucket(compress: str) -> bool:
    """PowerSGD's hook synchronizes the GPU at each bucket. On Gloo, commbench has to wait."""
    return power_sgd_rank(compress) is not None


def torch_has_uneven_caps() -> bool:
    return "bucket_cap_mb_list" in torch_source("nn/parallel/distributed.py")


@dataclass(frozen=True, kw_only=True)
class DdpFacts(StepFacts):
    bucket_bytes: tuple[int, ...] | None = None
    # What a step passes to all-reduce, after compression.
    wire_bytes: int | None = stored(since=2)

    @property
    def transfer_bytes(self) -> Sequence[int]:
        return self.bucket_bytes or ()


@dataclass(frozen=True, kw_only=True)
class BucketCase(Case):
    """A case whose chunks are DDP's buckets."""

    axis_title, axis_label = "cap", "bucket size"

    @property
    def bucket_cap_mb(self) -> float | tuple[float, ...] | None:
        """The argument to DistributedDataParallel."""
        if self.uneven_bytes:
            return tuple(map(_cap_mb, self.uneven_bytes))
        if self.chunk_bytes is not None:
            return _cap_mb(self.chunk_bytes)
        return None if self.chunking == "default" else float(self.size_bytes // MIB + 1)

    @property
    def nominal_chunk_bytes(self) -> int:
        if self.uneven_bytes:
            return max(self.uneven_bytes)
        return DEFAULT_BUCKET_BYTES if self.chunking == "default" else super().nominal_chunk_bytes

    @property
    def is_baseline(self) -> bool:
        return self.chunking == "default"

    def transfer_key(self, facts: Facts) -> Hashable:
        return facts.transfer_bytes

    @property
    def variant(self) -> str:
        if self.chunk_bytes is None:
            return "single" if self.chunking == "none" else self.chunking
        # A cap that was given as 2.4M is shown that way, and not as its rounded bytes.
        if self.chunk_bytes % KIB and len(text := megabytes(_cap_mb(self.chunk_bytes))) <= 5:
            return f"{text} MiB"
        return format_bytes(self.chunk_bytes) if self.chunk_bytes else "0"

    @property
    def variant_name(self) -> str:
        if isinstance(caps := self.bucket_cap_mb, tuple):
            return f"caps {'/'.join(map(megabytes, caps))} MiB"
        names = {"default": "default buckets", "none": "single bucket"}
        return names.get(self.chunking, f"cap {self.variant}")


@dataclass(frozen=True, kw_only=True)
class DdpCase(BucketCase, StepCase):
    accumulate: int = replace(ACCUMULATE, panel=_PANEL).field()
    compress: str = _setting(
        list_of(Values("NAME", _parse_compression)),
        f"{', '.join(COMPRESSIONS)} or powersgd:RANK.",
        "none",
        label="{} compression",
    ).field()
    optimizer: str = OPTIMIZER.field()
    bucket_view: bool = _setting(
        list_of(SWITCH), "gradient_as_bucket_view.", False, label="bucket views"
    ).field()
    static_graph: bool = _setting(
        list_of(SWITCH), "static_graph.", False, label="static graph"
    ).field()
    find_unused: bool = _setting(
        list_of(SWITCH),
        "find_unused_parameters. Default: on if the model needs it.",
        label="find_unused_parameters",
    ).field(False)
    compile: bool = replace(COMPILE, panel=_PANEL).field()

    facts = DdpFacts
    extra_samples = ("broadcast_s",)

    @property
    def compressed(self) -> bool:
        return self.compress != "none"

    @property
    def can_run(self) -> bool:
        """The compiler's first bucket has the default size, and no cap may be below that."""
        caps = self.uneven_bytes or ([] if self.chunk_bytes is None else [self.chunk_bytes])
        return not self.compile or all(cap >= DEFAULT_FIRST_BUCKET_BYTES for cap in caps)

    def least_transfer_s(self, world_size: int) -> float:
        return 0.0 if self.compressed else self.wire_s(world_size)

    def memory_bytes(self, cases: Sequence[Self], world: World, model: ModelProfile | None) -> int:
        assert model
        # The steps with communication off have an optimizer of their own.
        states = 2 * OPTIMIZER_STATES[self.optimizer]
        # Compression needs working memory, and PowerSGD keeps an error buffer for each cap.
        buckets = len(cases) * (2 if self.compressed else 1)
        # The second copy of the weights is the buffer for the transfers that are timed alone.
        weights_bytes = 2 * model.weight_bytes + self.batch * model.activation_bytes
        return (1 + buckets + states) * self.size_bytes + weights_bytes

    @property
    def hang_hint(self) -> str:
        if self.compile:
            return COMPILE_HINT
        if self.find_unused or not self.user_code:
            return ""
        return "A model that skips parameters in some steps or on some ranks needs --find-unused."

    def check_stored(self, ranks: int, is_ok: bool) -> None:
        super().check_stored(ranks, is_ok)
        power_sgd_rank(self.compress)


def _cap_mb(cap_bytes: int) -> float:
    """A number that DDP turns back into `cap_bytes`: 0.1 for what 0.1M was rounded to."""
    if cap_bytes % KIB == 0:
        return cap_bytes / MIB or ONE_BYTE_CAP_MB
    rounded = (round((cap_bytes + 0.5) / MIB, digits) for digits in range(8))
    return next((mb for mb in rounded if int(mb * MIB) == cap_bytes), cap_bytes / MIB)


def megabytes(cap_mb: float) -> str:
    return f"{Decimal(repr(cap_mb)).normalize():f}"


def cap_order(cap: Chunk) -> tuple[float, ...]:
    """Rising sizes, then a single bucket, then uneven caps."""
    if isinstance(cap, str):
        return (DEFAULT_BUCKET_BYTES + 0.5,) if cap == "default" else (math.inf,)
    return (math.inf, *cap) if isinstance(cap, tuple) else (cap,)


class DdpPlanner(StepPlanner[DdpCase]):
    given_caps: list[Chunk]

    def check(self) -> None:
        given = self.options["chunks"], self.options["bucket_cap_mb"]
        if all(given):
            raise UsageError("Give --chunks or --bucket-cap-mb, not both.")
        self.given_caps = caps = given[0] or given[1] or []
        if any(isinstance(cap, tuple) for cap in caps) and not torch_has_uneven_caps():
            raise UsageError(
                "--chunks: uneven caps need bucket_cap_mb_list, which this torch lacks."
            )
        if small := [cap for cap in given[0] or () if isinstance(cap, int) and 0 < cap < KIB]:
            self.notes.append(
                f"--chunks {small[-1]} means {small[-1]} bytes. "
                f"For bucket_cap_mb={small[-1]}, write {small[-1]}M."
            )

    def variants(self, case: DdpCase, batch: int | None) -> list[DdpCase]:
        model = self.profile
        if case.static_graph and model.static_graph_obstacle:
            raise UsageError(f"--static-graph: {model.static_graph_obstacle}")
        # A static graph finds its unused parameters itself.
        if model.unused_tensors and not case.static_graph and not case.find_unused:
            unused = f"loss leaves {counted(model.unused_tensors, 'parameter tensor')} unused"
            if self.options["find_unused"]:
                raise UsageError(
                    f"--find-unused off: the {unused}, which DDP accepts only with --find-unused "
                    "or --static-graph."
                )
            self.notes.append(f"The {unused}, so DDP runs with find_unused_parameters=True.")
            case = replace(case, find_unused=True)
        cases = [case.chunked(cap) for cap in sorted(set(self.caps(case)), key=cap_order)]
        if not all(one.can_run for one in cases):
            problem = "torch.compile refuses a bucket cap below 1 MiB"
            if not any(one.can_run for one in cases):
                raise UsageError(f"--compile: {problem}.")
            self.notes.append(f"Under DDP, {problem}, so those are not compiled.")
        return [one for one in cases if one.can_run]

    def caps(self, case: DdpCase) -> Sequence[Chunk]:
        if self.given_caps:
            return self.given_caps
        # Three caps between one bucket per tensor and a single bucket, none near the default.
        sizes = powers_of_four(KIB, case.size_bytes / 2)
        between = [cap for cap in sizes if not 0.5 < cap / DEFAULT_BUCKET_BYTES < 2][-3:]
        if not case.emulated and len(self.links) > 1 and self.cores_full and self.world.on_cpu:
            # With no free core nothing overlaps on this link, so the others get the time.
            return ["default"]
        return [0, *between, "default", 1 << case.size_bytes.bit_length()]

    def round_s(self, case: DdpCase) -> float:
        compute_s = case.accumulate * case.batch * self.profile.sample_s
        if case.measures_overlap:
            return 1.5 * compute_s + 2 * self.transfer_s(case)
        return compute_s + self.transfer_s(case)


CAPS = Setting(
    CHUNKS,
    "Bucket caps, as in 0,1M..64M:x4,default. 0 is one bucket per tensor, none a single bucket, "
    "default PyTorch's own bucketing, 1M/8M/32M uneven caps. Default: a sweep from 0 to a single "
    "bucket.",
)
BUCKET_CAP_MB = Setting(
    Values("MIB", _parse_caps_mb, FLOAT_LIST),
    "The same as --chunks, but a bare number is in MiB, as in PyTorch: 5,25.",
    alternative_to="chunks",
)
BENCHMARKS = [
    Benchmark(
        name="ddp-step",
        help="Time a DistributedDataParallel training step over a sweep of bucket sizes.",
        panel=PANEL,
        case=DdpCase,
        planner=DdpPlanner,
        options=STEP_OPTIONS | {"chunks": CAPS, "bucket_cap_mb": BUCKET_CAP_MB},
        has_timelines=True,
    )
]
