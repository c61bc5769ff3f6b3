"""The settings and planning that the strategies other than DDP share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, TypeVar

from commbench.benchmarks.steps.spec import (
    OPTIMIZER,
    OPTIMIZER_STATES,
    PANEL,
    STEP_OPTIONS,
    StepCase,
    StepPlanner,
)
from commbench.core.benchmark import Benchmark
from commbench.core.errors import NotApplicableError, UsageError
from commbench.core.models import ModelProfile
from commbench.core.settings import Setting, list_of, one_of, options_of
from commbench.core.world import World
from commbench.host.machine import require_torch

MIN_TORCH = (2, 11)
RECOMPUTE_ALIASES = {"on": "full", "true": "full", "off": "none", "false": "none"}

layout_setting = partial(Setting, panel="How to split the step (most take a list)", since=4)
strategy_benchmark = partial(
    Benchmark, panel=PANEL, options=STEP_OPTIONS, without={"expect": "reports no bandwidth"}
)

RECOMPUTE = layout_setting(
    list_of(replace(one_of(("none", "full"), RECOMPUTE_ALIASES, "[full|none]"), is_switch=True)),
    "Recompute each layer's activations in the backward pass.",
    "none",
    label="recomputation",
)


@dataclass(frozen=True, kw_only=True)
class StrategyCase(StepCase):
    optimizer: str = OPTIMIZER.field()

    def least_transfer_s(self, world_size: int) -> float:
        """Some strategies send far less than their gradients."""
        return 0.0

    def state_copies(self, ranks: int) -> float:
        """A rank's weights, gradients and two optimizers' states, in units of the whole model."""
        return (2 + 2 * OPTIMIZER_STATES[self.optimizer]) / ranks

    def memory_bytes(self, cases: Sequence[Self], world: World, model: ModelProfile | None) -> int:
        assert model
        check_bytes = 0 if self.can_skip_whole else self.whole_bytes(model)
        return (
            check_bytes + len(cases) * self.state_bytes(world, model) + self.activation_bytes(model)
        )

    @property
    def can_skip_whole(self) -> bool:
        """Whether it can be built and checked without the whole model on one rank."""
        return False

    def whole_bytes(self, model: ModelProfile) -> int:
        """The correctness check takes one step with the whole model, and keeps its gradients."""
        return 2 * model.weight_bytes + model.gradient_bytes

    def state_bytes(self, world: World, model: ModelProfile) -> int:
        return int(self.state_copies(world.world_size) * self.size_bytes)

    def activation_bytes(self, model: ModelProfile) -> int:
        return self.batch * model.activation_bytes

    def check_stored(self, ranks: int, is_ok: bool) -> None:
        super().check_stored(ranks, is_ok)
        counts = (getattr(self, name) for name in options_of(type(self)))
        if any(type(count) is int and count < 1 for count in counts) or self.replicas(ranks) < 1:
            raise ValueError("the layout does not match the ranks")


OwnStrategy = TypeVar("OwnStrategy", bound=StrategyCase)


class StrategyPlanner(StepPlanner[OwnStrategy]):
    # Roughly how many times a step sends the size of the gradients.
    traffic_factor = 0.1

    def check(self) -> None:
        require_torch(self.benchmark.name, MIN_TORCH)

    def compute_s(self, case: OwnStrategy) -> float:
        return case.passes * case.batch * self.profile.sample_s

    def round_s(self, case: OwnStrategy) -> float:
        return 2 * (self.compute_s(case) + self.traffic_factor * self.transfer_s(case))

    def check_one_dtype(self) -> None:
        if "+" in self.profile.dtype:
            raise NotApplicableError(
                f"--model: {self.benchmark.name} flattens parameters into one buffer, so they "
                f"must have one dtype, not {self.profile.dtype}."
            )


def check_divides(
    flag: str, part: int, whole: int, name: str, error: type[UsageError] = UsageError
) -> None:
    if whole % part:
        raise error(f"{flag} {part} does not divide {name}, which is {whole}.")
