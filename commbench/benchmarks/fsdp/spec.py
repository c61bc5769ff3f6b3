"""The fsdp-step command: FSDP's settings, and the sweep over layers per group."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from commbench.benchmarks.steps.spec import (
    ACCUMULATE,
    COMPILE,
    COMPILE_HINT,
    DEFAULT_PRECISION,
    with_help,
)
from commbench.benchmarks.strategies.spec import (
    RECOMPUTE,
    StrategyCase,
    StrategyPlanner,
    check_divides,
    layout_setting,
    strategy_benchmark,
)
from commbench.core.errors import NotApplicableError
from commbench.core.models import ModelProfile, is_own_code
from commbench.core.settings import SWITCH, Values, integer, list_of
from commbench.core.world import World
from commbench.text.wording import counted


def _parse_layer_count(flag: str, text: str) -> float:
    return math.inf if text == "all" else int(integer().parse(flag, text))


@dataclass(frozen=True, kw_only=True)
class FsdpCase(StrategyCase):
    layers_per_group: int = layout_setting(
        list_of(Values("N", _parse_layer_count)),
        "Layers that are gathered and reduced together, or all. Default: 1,4; on GPUs 1,2,4,8,all.",
        varies_with=("chunks",),
    ).field(1)
    zero: int = layout_setting(
        list_of(integer(2, 3, "2|3")),
        "3 reshards after the forward pass; 2 keeps the weights gathered.",
        3,
        label="ZeRO-{}",
        always_labeled=True,
    ).field()
    shard_size: int | None = layout_setting(
        list_of(integer()),
        "Shard within groups of N ranks, and replicate across them. Default: all ranks.",
        label="sharded in groups of {}",
    ).field()
    offload: bool = layout_setting(
        list_of(SWITCH), "Keep shards and the optimizer on the CPU.", False, label="CPU offload"
    ).field()
    recompute: str = RECOMPUTE.field()
    # None without accumulation, as in the results of earlier releases.
    accumulate: int | None = replace(
        ACCUMULATE,
        help="Gradient accumulation steps. Each reduces its gradients.",
        panel=RECOMPUTE.panel,
        default=None,
    ).field()
    compile: bool = replace(COMPILE, panel=RECOMPUTE.panel).field()

    axis = (*StrategyCase.axis, "layers_per_group")
    axis_title, axis_label = "group", "layer group size"

    def has_one_peer(self, world_size: int) -> bool:
        return True

    def shards(self, ranks: int) -> int:
        return self.shard_size or ranks

    def state_copies(self, ranks: int) -> float:
        return super().state_copies(self.shards(ranks))

    def state_bytes(self, world: World, model: ModelProfile) -> int:
        frozen_bytes = (model.weight_bytes - model.gradient_bytes) // self.shards(world.world_size)
        return super().state_bytes(world, model) + frozen_bytes

    def memory_bytes(self, cases: Sequence[Self], world: World, model: ModelProfile | None) -> int:
        assert model
        # What lies outside the layers stays gathered, and so do two groups or, with ZeRO-2, all.
        group_bytes = max(case.chunk_bytes or 0 for case in cases)
        layers_bytes = (
            model.layers_bytes if self.zero == 2 else min(2 * group_bytes, model.layers_bytes)
        )
        outside_bytes = model.weight_bytes - model.layers_bytes
        # The step with communication off keeps a copy of the shards.
        copy_bytes = self.size_bytes // self.shards(world.world_size)
        # A transfer's input and output, in the step, with communication off, and timed alone.
        buffers_bytes = 8 * max(outside_bytes, group_bytes)
        gathered_bytes = 2 * outside_bytes + layers_bytes + buffers_bytes + copy_bytes
        return super().memory_bytes(cases, world, model) + gathered_bytes * self.can_skip_whole

    @property
    def can_skip_whole(self) -> bool:
        return not is_own_code(self.model)

    @property
    def hang_hint(self) -> str:
        return COMPILE_HINT if self.compile else ""

    def dtype_name(self, how: str = "computing in") -> str:
        return super().dtype_name(how)

    @property
    def variant(self) -> str:
        return counted(self.layers_per_group, "layer")

    @property
    def variant_name(self) -> str:
        return f"{self.variant} per group"


class FsdpPlanner(StrategyPlanner[FsdpCase]):
    traffic_factor = 3
    # On CPUs FSDP waits for each transfer, so an emulated link would show no more overlap.
    emulates_link = False

    def check(self) -> None:
        super().check()
        for size in self.options["shard_size"] or ():
            check_divides("--shard-size", size, self.world.world_size, "the number of ranks")

    def known_profile(self) -> ModelProfile | None:
        profile = super().known_profile()
        return profile if profile and profile.layers else None

    def variants(self, case: FsdpCase, batch: int | None) -> list[FsdpCase]:
        model, given = self.profile, self.options["layers_per_group"] or []
        self.check_one_dtype()
        if model.sharding_obstacle:
            raise NotApplicableError(
                f"--model: FSDP cannot shard it, because {model.sharding_obstacle}."
            )
        if case.offload and self.world.on_cpu:
            self.notes.append("These ranks compute on the CPU, so --offload has no effect.")
        if any(model.layers < size < math.inf for size in given):
            self.notes.append(f"The model has {counted(model.layers, 'layer')}; no group has more.")
        if case.accumulate == 1:
            case = replace(case, accumulate=None)
        if case.shard_size == self.world.world_size:
            case = replace(case, shard_size=None)
        # On CPUs, one group of all layers takes almost as long as those two together.
        default = [1, 4] if self.world.on_cpu else [1, 2, 4, 8, model.layers]
        return [
            replace(case, layers_per_group=size).chunked(size * model.layers_bytes // model.layers)
            for size in sorted({min(size, model.layers) for size in given or default})
        ]


BENCHMARKS = [
    strategy_benchmark(
        name="fsdp-step",
        help="Time a fully sharded (FSDP) training step over a sweep of layers per group.",
        case=FsdpCase,
        planner=FsdpPlanner,
        options=with_help(
            precision=f"fp32, bf16 or fp16, to gather, compute and reduce in. {DEFAULT_PRECISION}"
        ),
    )
]
