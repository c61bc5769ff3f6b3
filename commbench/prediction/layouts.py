"""The training job of a GPT-style model, and its possible parallel layouts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product

from commbench.core.errors import UsageError, check_range
from commbench.prediction.options import MAX_GPUS, OPTIONS

MAX_LAYOUTS = 50_000


@dataclass(frozen=True)
class Training:
    """The settings that all layouts of one prediction share. Fields have their flags' names."""

    layers: int
    hidden: int
    heads: int
    global_batch: int
    seq: int = OPTIONS["seq"].default
    vocab: int = OPTIONS["vocab"].default
    recompute: str = OPTIONS["recompute"].default
    sequence_parallel: bool = False
    zero: int = 0

    def __post_init__(self) -> None:
        if self.heads > self.hidden:
            raise UsageError(f"--heads {self.heads} is more than --hidden {self.hidden}.")

    @property
    def layer_params(self) -> int:
        return 12 * self.hidden**2 + 13 * self.hidden

    @property
    def params(self) -> int:
        """The output layer shares the embeddings' weights."""
        return self.layers * self.layer_params + (self.vocab + self.seq) * self.hidden

    def flop(self, recomputed: bool = True) -> float:
        """The matmul FLOP of one iteration. Narayanan et al. 2021 include recomputation."""
        tokens, width = self.global_batch * self.seq, self.hidden
        dense, attention = 24.0 * tokens * width**2, 4.0 * tokens * self.seq * width
        again = {"full": dense + attention, "selective": attention, "none": 0}[self.recompute]
        layer = 3 * (dense + attention) + again * recomputed
        return self.layers * layer + 6.0 * tokens * width * self.vocab


@dataclass(frozen=True)
class Layout:
    gpus: int
    tp: int
    pp: int
    microbatch_size: int
    interleave: int

    @property
    def dp(self) -> int:
        return self.gpus // (self.tp * self.pp)

    def microbatches(self, training: Training) -> int:
        return training.global_batch // (self.dp * self.microbatch_size)

    def stage_layers(self, training: Training) -> int:
        """On the GPU that has the most."""
        return math.ceil(training.layers / (self.pp * self.interleave)) * self.interleave

    def obstacle(self, training: Training) -> str | None:
        tp, pp, stages = self.tp, self.pp, self.pp * self.interleave
        if self.gpus % (tp * pp):
            return f"--tp {tp} x --pp {pp} does not divide {self.gpus} GPUs."
        if training.heads % tp:
            return f"--tp {tp} does not divide {training.heads} heads."
        if stages > training.layers:
            return f"{stages} pipeline stages are too many for {training.layers} layers."
        if training.global_batch % (self.dp * self.microbatch_size):
            return (
                f"--global-batch {training.global_batch} does not divide into microbatches of "
                f"{self.microbatch_size} on {self.dp} data-parallel replicas."
            )
        if self.interleave > 1 and pp == 1:
            return "--interleave needs a pipeline: --pp 2 or more."
        if self.interleave > 1 and (training.layers % stages or self.microbatches(training) % pp):
            return (
                f"--interleave {self.interleave} needs layers divisible by {stages} stages, and "
                f"microbatches divisible by --pp {pp}; there are {training.layers} and "
                f"{self.microbatches(training)}."
            )
        return None


@dataclass(frozen=True)
class LayoutChoice:
    """The values that the user fixed. Those that are None are searched."""

    tp: int | None
    pp: int | None
    microbatch_size: int | None
    interleaves: Sequence[int]

    def __post_init__(self) -> None:
        for interleave in self.interleaves:
            check_range("--interleave", interleave, 1, 10**4)

    @property
    def is_search(self) -> bool:
        return not (self.tp and self.pp) or len(self.interleaves) > 1

    def check_size(self, training: Training, gpu_counts: Sequence[int]) -> None:
        shapes = replace(self, interleaves=[1])
        tried = (one for gpus in gpu_counts for one in shapes._candidates(training, gpus))
        if next(islice(tried, MAX_LAYOUTS // len(self.interleaves), None), None):
            raise UsageError(
                f"The search has more than the limit of {MAX_LAYOUTS:,} layouts. Give fewer --gpus "
                "or --interleave values, or fix --tp, --pp or --microbatch-size."
            )

    def layouts(self, training: Training, gpus: int) -> list[Layout]:
        tried = list(self._candidates(training, gpus))
        if valid := [layout for layout in tried if not layout.obstacle(training)]:
            return valid
        if not self.is_search:
            raise UsageError(str(tried[0].obstacle(training)))
        if any(not replace(layout, interleave=1).obstacle(training) for layout in tried):
            raise UsageError(
                f"No layout of {gpus} GPUs is valid with that --interleave. It needs --pp 2 or "
                "more, layers divisible by their product, and microbatches divisible by --pp."
            )
        raise UsageError(
            f"No layout of {gpus} GPUs is valid. --tp must divide the heads, --pp be at most the "
            "layers, and the replicas that are left divide --global-batch into whole microbatches."
        )

    def _candidates(self, training: Training, gpus: int) -> Iterator[Layout]:
        tps = [self.tp] if self.tp else _divisors(math.gcd(training.heads, gpus))
        pps = [self.pp] if self.pp else _divisors(gpus, most=training.layers)
        for tp, pp in product(tps, pps):
            batch = training.global_batch * tp * pp // gpus
            sizes = [self.microbatch_size] if self.microbatch_size else _divisors(batch, most=64)
            for size, interleave in product(sizes, self.interleaves):
                yield Layout(gpus, tp, pp, size, interleave)


def _divisors(number: int, most: int = MAX_GPUS) -> list[int]:
    return [1, *(one for one in range(2, min(number, most) + 1) if number % one == 0)]
