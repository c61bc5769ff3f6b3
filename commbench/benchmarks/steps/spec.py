"""What all training steps' options share: the model, its batch, and the knobs to sweep."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

from commbench.core.backends import EXTRAS
from commbench.core.chunks import Sweep
from commbench.core.collectives import DTYPE_SPELLINGS
from commbench.core.errors import UsageError, check_range, choose
from commbench.core.knobs import knob_settings
from commbench.core.models import PRECISIONS, ModelProfile, Transformer, known_shape, model_name
from commbench.core.options import StepOptions
from commbench.core.plan import Case, Inspection, Sampling, World
from commbench.core.units import NATIVE
from commbench.planning.world import rough_speeds

Kind = TypeVar("Kind", bound=StepOptions)


class StepRequest(ABC, Generic[Kind]):
    """The constructor checks all that can be checked without building the model."""

    knobs: Sequence[str]

    def __init__(self, benchmark: str, options: Kind, world: World, links: list[str]) -> None:
        self.benchmark, self.options, self.world, self.links = benchmark, options, world, links
        if world.backend in EXTRAS:
            raise UsageError(f"--backend {world.backend} runs collectives only, not {benchmark}.")
        self.name = model_name(options.model)
        self.precision = choose("--precision", options.precision, PRECISIONS, DTYPE_SPELLINGS)
        check_range("--batch", options.batch, 1, 10**6)
        check_range("--global-batch", options.global_batch, 1, 10**6)
        check_range("--seq", options.seq, 1, 10**6)
        if options.batch is not None and options.global_batch is not None:
            raise UsageError("Give --batch (a rank) or --global-batch (all ranks), not both.")
        self.settings = knob_settings(options, self.knobs)
        self.check()
        self.batches = [self._batch(knobs) for knobs in self.settings]

    @abstractmethod
    def check(self) -> None:
        """Refuses what this kind of step cannot do."""

    @abstractmethod
    def sweeps(self, model: ModelProfile, cores_full: bool, notes: list[str]) -> list[Sweep]: ...

    def batch_parts(self, knobs: dict[str, Any]) -> tuple[int, str]:
        """Into how many parts a global batch is cut, and what they are."""
        return self.world.world_size, f"{self.world.world_size} ranks"

    def known_profile(self) -> ModelProfile | None:
        shape, seq = known_shape(self.name), self.options.seq
        if shape is None:
            return None
        on_cpu = self.world.device == "cpu"
        if isinstance(shape, Transformer):
            check_range(f"--seq of {self.name}", seq, 1, shape.positions)
            seq = seq or (shape.cpu_seq if on_cpu else shape.gpu_seq)
        elif seq is not None:
            raise UsageError(f"--seq does not apply to {self.name}, which takes images.")
        profile = ModelProfile(
            weight_bytes=4 * shape.params,
            gradient_bytes=4 * shape.params,
            dtype="float32",
            batch=shape.cpu_batch if on_cpu else shape.gpu_batch,
            seq=seq,
            activation_bytes=shape.activation_bytes(seq),
            sample_s=shape.step_flop(seq) / rough_speeds(self.world)[1],
        )
        if isinstance(shape, Transformer):
            return replace(profile, layers=shape.layers, layers_bytes=4 * shape.layers_params)
        return profile

    def inspection(self, sampling: Sampling) -> Inspection:
        alone = replace(self.world, backend="gloo", world_size=1, pin=False, launcher=None)
        batch = min(filter(None, self.batches), default=None)
        return Inspection(alone, sampling, self.name, batch, self.options.seq, self.precision)

    def case(self, model: ModelProfile, batch: int | None, **settings: Any) -> Case:
        return Case(
            self.benchmark,
            NATIVE,
            model.gradient_bytes,
            model.dtype,
            model=self.name,
            batch=batch or model.batch,
            seq=model.seq,
            precision=self.precision,
            **settings,
        )

    def _batch(self, knobs: dict[str, Any]) -> int | None:
        """Samples a rank in one forward pass, if the user chose them."""
        if (total := self.options.global_batch) is None:
            return self.options.batch
        parts, named = self.batch_parts(knobs)
        if total % parts:
            raise UsageError(f"--global-batch {total} does not divide by {named}.")
        return total // parts
