"""The ways to spread a training job over GPUs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product

from commbench.core.errors import UsageError, check_range
from commbench.prediction.cluster import Cluster
from commbench.prediction.options import MAX_GPUS
from commbench.prediction.training import Training

MAX_LAYOUTS = 50_000
MOST_INTERLEAVE, USUAL_INTERLEAVES = 10, (1, 2, 4, 8)


@dataclass(frozen=True)
class Layout:
    gpus: int
    tp: int
    pp: int
    microbatch_size: int
    interleave: int
    cp: int = 1
    # With hybrid sharding, the ranks that share one copy of the training state.
    shard_size: int | None = None

    @property
    def dp(self) -> int:
        return self.gpus // (self.tp * self.pp * self.cp)

    @property
    def replicas(self) -> int:
        """The ranks that have the same weights, and so sum their gradients."""
        return self.dp * self.cp

    @property
    def shards(self) -> int:
        return self.shard_size or self.replicas

    def microbatches(self, training: Training) -> int:
        return training.global_batch // (self.dp * self.microbatch_size)

    def tokens(self, training: Training) -> int:
        """Of one microbatch on one GPU."""
        return self.microbatch_size * training.seq // self.cp

    def stage_layers(self, training: Training) -> int:
        """On the GPU that has the most."""
        return math.ceil(training.shape.layers / (self.pp * self.interleave)) * self.interleave

    def has_tp_across(self, cluster: Cluster) -> bool:
        """Whether some tensor-parallel group spans NVLink domains."""
        domain = cluster.domain_gpus(self.gpus)
        return self.gpus > domain and domain % self.tp != 0

    def obstacle(self, training: Training) -> str | None:
        shape, tp, pp, stages = training.shape, self.tp, self.pp, self.pp * self.interleave
        if self.gpus % (tp * pp * self.cp):
            cp = f" x --cp {self.cp}" if self.cp > 1 else ""
            return f"--tp {tp} x --pp {pp}{cp} does not divide {self.gpus} GPUs."
        if shape.heads % tp:
            return f"--tp {tp} does not divide {shape.heads} heads."
        if shape.kv_heads % tp:
            return f"--tp {tp} does not divide {shape.kv_heads} key-value heads."
        if training.seq % self.cp:
            return f"--cp {self.cp} does not divide --seq {training.seq}."
        if self.replicas % self.shards:
            return f"--shard-size {self.shards} does not divide {self.replicas} replicas."
        # A stage can have only the embedding or the output layer.
        spare = training.framework.spare_layers
        if stages > shape.layers + spare * (self.interleave > 1):
            return f"{stages} pipeline stages are too many for {shape.layers} layers."
        if training.global_batch % (self.dp * self.microbatch_size):
            return (
                f"--global-batch {training.global_batch} does not divide into microbatches of "
                f"{self.microbatch_size} on {self.dp} data-parallel replicas."
            )
        if self.interleave > 1 and pp == 1:
            return "--interleave needs a pipeline: --pp 2 or more."
        is_even = -shape.layers % stages <= spare
        if self.interleave > 1 and (not is_even or self.microbatches(training) % pp):
            almost = f" (or up to {spare} fewer)" if spare else ""
            return (
                f"--interleave {self.interleave} needs layers divisible by {stages} "
                f"stages{almost}, and "
                f"microbatches divisible by --pp {pp}; there are {shape.layers} and "
                f"{self.microbatches(training)}."
            )
        return None


@dataclass(frozen=True)
class LayoutChoice:
    """The values that the user fixed. Those that are None are searched."""

    tp: int | None
    pp: int | None
    microbatch_size: int | None
    interleaves: Sequence[int] | None
    cps: Sequence[int] = (1,)
    shard_size: int | None = None
    # If set, FSDP is also tried with a copy of the state on each node of this many GPUs.
    hybrid_gpus: int | None = None

    def __post_init__(self) -> None:
        for flag, values in (("--interleave", self.interleaves), ("--cp", self.cps)):
            for value in values or ():
                check_range(flag, value, 1, 10**4)

    @property
    def is_search(self) -> bool:
        return not (self.tp and self.pp) or len(self.interleaves or [1]) * len(self.cps) > 1

    def check_size(self, trainings: Sequence[Training], gpu_counts: Sequence[int]) -> None:
        shapes = replace(self, interleaves=[1], hybrid_gpus=None)
        tried = (one for gpus in gpu_counts for one in shapes._candidates(trainings[0], gpus))
        if next(
            islice(tried, MAX_LAYOUTS // len(self.interleaves or USUAL_INTERLEAVES), None), None
        ):
            raise UsageError(
                f"The search has more than the limit of {MAX_LAYOUTS:,} layouts. Give fewer --gpus "
                "or --interleave values, or fix --tp, --pp or --microbatch-size."
            )

    def layouts(self, training: Training, gpus: int) -> list[Layout]:
        tried = list(self._candidates(training, gpus))
        if valid := [layout for layout in tried if not layout.obstacle(training)]:
            return valid
        if (self.tp and self.pp) and (not self.is_search or tried[0].interleave == 1):
            raise UsageError(str(tried[0].obstacle(training)))
        if self.tp and training.shape.kv_heads % self.tp and gpus % self.tp == 0:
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
        tps = [self.tp] if self.tp else _divisors(math.gcd(training.shape.kv_heads, gpus))
        pps = [self.pp] if self.pp else _divisors(gpus, most=training.shape.layers)
        for tp, pp, cp in product(tps, pps, self.cps):
            batch = training.global_batch * tp * pp * cp // gpus
            sizes = [self.microbatch_size] if self.microbatch_size else _divisors(batch, most=64)
            shard_sizes = [self.shard_size]
            if training.has_fsdp and 1 < (own := (self.hybrid_gpus or 0) // tp) < gpus // tp // pp:
                shard_sizes.append(own)
            stage_layers = math.ceil(training.shape.layers / pp) if pp > 1 else 1
            interleaves = self.interleaves or _divisors(stage_layers, MOST_INTERLEAVE)
            for size, interleave, shards in product(sizes, interleaves, shard_sizes):
                yield Layout(gpus, tp, pp, size, interleave, cp, shards)


def _divisors(number: int, most: int = MAX_GPUS) -> list[int]:
    return [1, *(one for one in range(2, min(number, most) + 1) if number % one == 0)]
