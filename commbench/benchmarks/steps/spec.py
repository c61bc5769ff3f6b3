"""The settings and planning that all training steps share: the model, its batch, its optimizer."""

import itertools
import math
import os
import shutil
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar, cast

from commbench.core.backends import EXTRAS
from commbench.core.benchmark import Planner
from commbench.core.case import Case, Facts
from commbench.core.chunks import check_case_count
from commbench.core.collective import DTYPE_ALIASES
from commbench.core.collectives import COLLECTIVES
from commbench.core.device import rough_speeds
from commbench.core.errors import UsageError, check_range
from commbench.core.models import (
    AUTO_DTYPE,
    HUGGING_FACE,
    MODELS,
    OTHER_FORMS,
    Adaptation,
    ModelProfile,
    Transformer,
    known_shape,
    model_name,
)
from commbench.core.plan import Inspection, Sampling
from commbench.core.settings import (
    SWITCH,
    Setting,
    Values,
    integer,
    list_of,
    one_of,
    options_of,
    stored,
)
from commbench.core.units import NATIVE
from commbench.core.world import World
from commbench.host.machine import require_torch
from commbench.text.numbers import format_bytes
from commbench.text.wording import counted, joined

PANEL = "Training steps"
PRECISIONS = ("float32", "bfloat16", "float16")
# How many tensors of a parameter's size each optimizer keeps.
OPTIMIZER_STATES = {"sgd": 0, "momentum": 1, "adam": 2, "adamw": 2}
ONE_PROCESS, SHARDS = "one-process", "shards"
# The most seconds of sampling per case.
STEP_BUDGET_S = 20.0
DEFAULT_PRECISION = "Default: bf16 on GPUs that have it, for fp32 weights; else fp32."
SLOW_FLOAT32 = (
    "In float32 without TF32, a GPU computes several times slower than in real training, so "
    "communication looks far smaller than it is. Add --precision bf16."
)

OPTIMIZER = Setting(
    list_of(one_of(OPTIMIZER_STATES)),
    f"{', '.join(OPTIMIZER_STATES)}.",
    "sgd",
    label=lambda name: "sgd with momentum" if name == "momentum" else name,
    across_benchmarks=True,
)
ACCUMULATE = Setting(
    list_of(integer()),
    "Gradient accumulation steps, all but the last under no_sync.",
    1,
    label="gradient accumulation {}",
    since=2,
)
COMPILE = Setting(
    list_of(SWITCH),
    "torch.compile, or off,on for both. Compilation is reported, and not timed with the steps.",
    False,
    label="torch.compile",
    since=8,
)
COMPILING_TORCH = (2, 6)
# The default --timeout: nothing shows progress while the compiler works.
COMPILING_TIMEOUT_S = 1800.0
COMPILE_HINT = "If it was still compiling, give a longer --timeout."


@dataclass(frozen=True)
class Traffic:
    """One rank's calls of one collective in a step."""

    collective: str
    calls: int
    # What the rank sends under a bandwidth-optimal algorithm.
    sent_bytes: int


@dataclass(frozen=True, kw_only=True)
class StepFacts(Facts):
    params: int | None = None
    # Each rank's peak of live tensors, and the traffic of the rank that sends most.
    memory_bytes: tuple[int, ...] | None = stored(since=4)
    traffic: tuple[Traffic, ...] | None = stored(since=4)
    compile_s: float | None = stored(since=8)
    # What a strategy's first step was compared with: ONE_PROCESS or SHARDS.
    checked_against: str | None = stored(since=8)


@dataclass(frozen=True, kw_only=True)
class StepCase(Case):
    model: str = Setting(
        Values("NAME", lambda flag, given: model_name(given)),
        f"{', '.join(MODELS)}, {OTHER_FORMS}.",
        "60m",
        across_benchmarks=True,
        varies_with=("dtype", "seq", "size_bytes"),
    ).field()
    batch: int = Setting(
        integer(most=10**6),
        "Batch size per rank. Default: depends on the device.",
        across_benchmarks=True,
    ).field(1)
    seq: int | None = Setting(
        integer(most=10**6),
        "Sequence length. Default: 128; 1024 for 60m on a GPU.",
        across_benchmarks=True,
    ).field()
    precision: str = Setting(
        one_of(PRECISIONS, DTYPE_ALIASES, "TYPE"),
        f"fp32, or bf16 or fp16 under autocast. {DEFAULT_PRECISION}",
        across_benchmarks=True,
    ).field("float32")
    param_dtype: str | None = Setting(
        one_of((*PRECISIONS, AUTO_DTYPE), DTYPE_ALIASES, "TYPE"),
        "The weights' type: fp32, bf16, fp16, or auto for that of a Hugging Face config.",
        label=lambda name: "the config's weight type" if name == AUTO_DTYPE else f"{name} weights",
        since=8,
        across_benchmarks=True,
        varies_with=("dtype", "size_bytes"),
    ).field()
    lora: int | None = Setting(
        integer(metavar="RANK"),
        "Freeze the model, and train float32 LoRA adapters of this rank on its linear layers.",
        label="LoRA rank {}",
        since=8,
        across_benchmarks=True,
        varies_with=("dtype", "size_bytes"),
    ).field()

    facts = StepFacts
    collective = COLLECTIVES["allreduce"]
    measures_exposure = True

    @property
    def user_code(self) -> str | None:
        return None if known_shape(self.model) else self.model

    @property
    def adaptation(self) -> Adaptation:
        return Adaptation(self.param_dtype, self.lora)

    @property
    def computes_in_float32(self) -> bool:
        return self.precision == self.dtype == "float32" and self.param_dtype in (None, "float32")

    def dry_run_notes(self, world: World) -> list[str]:
        return [SLOW_FLOAT32] if self.computes_in_float32 and not world.on_cpu else []

    def replicas(self, world_size: int) -> int:
        """The data-parallel size: how many ranks, or sets of ranks, have a batch of their own."""
        return world_size

    def global_batch(self, world_size: int) -> int:
        return self.passes * self.batch * self.replicas(world_size)

    @property
    def is_compiled(self) -> bool:
        return bool(getattr(self, "compile", False))

    @property
    def passes(self) -> int:
        """The forward and backward passes of one optimizer step."""
        return getattr(self, "accumulate", None) or 1

    def batch_divisor_name(self, world_size: int) -> str:
        """What --global-batch is divided by."""
        ranks = counted(world_size, "rank")
        return f"{ranks} x --accumulate {self.passes}" if self.passes > 1 else ranks

    @property
    def name(self) -> str:
        return f"{self.benchmark} {self.model}"

    @property
    def subject(self) -> str:
        return self.model

    @property
    def short_name(self) -> str:
        return self.variant_name

    @property
    def size_name(self) -> str:
        return f"{format_bytes(self.size_bytes)} of gradients"

    def batch_name(self, per: str = "rank") -> str:
        shape = f"{self.batch} x {self.seq} tokens" if self.seq else f"batch size {self.batch}"
        return f"{shape} per {per}"

    def dtype_name(self, how: str = "autocast to") -> str:
        return joined(self.dtype, self.precision != "float32" and f"{how} {self.precision}")

    @property
    def description(self) -> str:
        shape = self.model, self.size_name, self.batch_name(), self.dtype_name()
        return joined(*shape, *self.labels.values())


OwnStep = TypeVar("OwnStep", bound=StepCase)
STEP_OPTIONS = options_of(StepCase) | {
    "global_batch": Setting(
        integer(most=10**6),
        "Batch size over all ranks and gradient accumulation steps.",
        alternative_to="batch",
    )
}


def with_help(**texts: str) -> dict[str, Setting]:
    """`STEP_OPTIONS`, with other help for some."""
    return STEP_OPTIONS | {name: replace(STEP_OPTIONS[name], help=texts[name]) for name in texts}


class StepPlanner(Planner[OwnStep]):
    """Makes one sweep for each combination of the settings that were given as lists."""

    profile: ModelProfile
    emulates_link = True
    # Whether planning needs to see the model take a step.
    needs_step = True

    def prepare(self) -> None:
        options = self.options
        if self.world.backend in EXTRAS:
            raise UsageError(
                f"--backend {self.world.backend} runs collectives only, not {self.benchmark.name}."
            )
        if options["batch"] and options["global_batch"]:
            raise UsageError("Give --batch (per rank) or --global-batch (all ranks), not both.")
        is_mixed = self.has_bfloat16 and options["param_dtype"] in (None, "float32")
        options["precision"] = options["precision"] or ("bfloat16" if is_mixed else "float32")
        kind = self.benchmark.case
        swept = (name for name, one in options_of(kind).items() if one.takes_list)
        axes = {n: options[n] for n in swept if options[n] and n not in ("link", *kind.axis)}
        check_case_count(math.prod(map(len, axes.values())))
        self._combinations = [
            dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())
        ]
        self.check()
        if any(one.get("compile") for one in self._combinations):
            self._check_compiler()
            if self.sampling.timeout_s == Sampling.timeout_s:
                self.sampling = replace(self.sampling, timeout_s=COMPILING_TIMEOUT_S)
        self._batches = [self._batch(self.template(NATIVE, **one)) for one in self._combinations]
        known, first = self.known_profile(), self.template(NATIVE)
        if known is None or first.adaptation != Adaptation():
            known = self._inspected_profile(first, known)
        self.model = self.profile = known
        self.notes += self.profile.notes

    def check(self) -> None:
        """Refuses what can be refused without building the model."""

    def _check_compiler(self) -> None:
        require_torch("--compile", COMPILING_TORCH)
        if self.world.on_cpu and not shutil.which(os.environ.get("CXX", "c++")):
            raise UsageError("--compile on the CPU needs a C++ compiler. Install g++, or set CXX.")

    @abstractmethod
    def variants(self, case: OwnStep, batch: int | None) -> Sequence[OwnStep]:
        """The values of the swept axis. `batch` is the size that the user asked for, if any."""

    def sweeps(self, link: str) -> Iterator[Sequence[OwnStep]]:
        model = self.profile
        for settings, batch in zip(self._combinations, self._batches, strict=True):
            shape = {"size_bytes": model.gradient_bytes, "dtype": model.dtype, "seq": model.seq}
            case = self.template(link, batch=batch or model.batch, **shape, **settings)
            yield self.variants(case, batch)

    def budget_s(self, cases: Sequence[OwnStep], round_s: float) -> float:
        # Little can overlap on loopback, so emulated links get more of the time.
        most_s = STEP_BUDGET_S / 2 if self.world.on_cpu and not cases[0].emulated else STEP_BUDGET_S
        return min(max(40 * round_s, 2 * len(cases)), most_s * len(cases))

    def known_profile(self) -> ModelProfile | None:
        """Of a built-in model."""
        name, seq, on_cpu = self.options["model"], self.options["seq"], self.world.on_cpu
        if (shape := known_shape(name)) is None:
            return None
        if isinstance(shape, Transformer):
            check_range(f"--seq of {name}", seq, 1, shape.positions)
            seq = seq or (shape.cpu_seq if on_cpu else shape.gpu_seq)
        elif seq is not None:
            raise UsageError(f"--seq does not apply to {name}, which takes images.")
        profile = ModelProfile(
            weight_bytes=4 * shape.params,
            gradient_bytes=4 * shape.params,
            dtype="float32",
            batch=shape.cpu_batch if on_cpu else shape.gpu_batch,
            seq=seq,
            activation_bytes=shape.activation_bytes(seq),
            sample_s=shape.step_flop(seq) / rough_speeds(self.world.device)[1],
        )
        if isinstance(shape, Transformer):
            return replace(profile, layers=shape.layers, layers_bytes=4 * shape.layers_params)
        return profile

    def _inspected_profile(self, case: OwnStep, plain: ModelProfile | None) -> ModelProfile:
        """`plain` is that of a built-in model before it is adapted."""
        alone = replace(self.world, backend="gloo", world_size=1, pin=False, launcher=None)
        batch = min(filter(None, self._batches), default=plain.batch if plain else None)
        if case.model.startswith(HUGGING_FACE):
            # Its profile is per sample, so a suite's runs can share one.
            batch = batch and 1
        shape = case.model, batch, plain.seq if plain else case.seq, case.precision
        details = case.adaptation, self.world.world_size, self.needs_step
        return self.inspect(Inspection(alone, self.sampling, *shape, *details))

    def _batch(self, case: OwnStep) -> int | None:
        total: int | None = self.options["global_batch"]
        if total is None:
            return cast(int | None, self.options["batch"])
        ranks = self.world.world_size
        if total % (divisor := case.global_batch(ranks)):
            name = case.batch_divisor_name(ranks)
            raise UsageError(f"--global-batch {total} is not divisible by {name}.")
        return total // divisor
