"""The ddp-step command: DDP's settings, and the sweep over bucket caps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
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
from commbench.core.case import Chunk
from commbench.core.chunks import powers_of_four
from commbench.core.errors import UsageError, choose
from commbench.core.models import ModelProfile
from commbench.core.settings import SWITCH, Setting, Values, integer, list_of, stored
from commbench.core.units import KIB
from commbench.core.world import World
from commbench.host.machine import torch_source
from commbench.text.wording import counted
from commbench.tuning.buckets import POWER_SGD, BucketRule, power_sgd_rank
from commbench.tuning.caps import (
    BUCKET_CAP_MB,
    CAPS,
    DEFAULT_BUCKET_BYTES,
    DEFAULT_FIRST_BUCKET_BYTES,
    BucketCase,
    cap_order,
    given_caps,
)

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

    def has_one_peer(self, world_size: int) -> bool:
        return True

    @property
    def compressed(self) -> bool:
        return self.compress != "none"

    @property
    def bucket_rule(self) -> BucketRule:
        least_bytes = DEFAULT_FIRST_BUCKET_BYTES if self.compile else 0
        return BucketRule(self.find_unused and not self.static_graph, least_bytes)

    @property
    def can_run(self) -> bool:
        return self.bucket_rule.allows(self.chunk)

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


class DdpPlanner(StepPlanner[DdpCase]):
    given_caps: list[Chunk]

    def check(self) -> None:
        self.given_caps = caps = given_caps(self.options)
        if any(isinstance(cap, tuple) for cap in caps) and not torch_has_uneven_caps():
            raise UsageError(
                "--chunks: uneven caps need bucket_cap_mb_list, which this torch lacks."
            )
        in_bytes = self.options["chunks"] or ()
        if small := [cap for cap in in_bytes if isinstance(cap, int) and 0 < cap < KIB]:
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
