"""DDP's rule for putting gradients into buckets, and what each bucket then sends."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from commbench.core.case import Chunk
from commbench.tuning.caps import DEFAULT_BUCKET_BYTES, DEFAULT_FIRST_BUCKET_BYTES

POWER_SGD = "powersgd"
_CAST_TO = {"fp16": "float16", "bf16": "bfloat16"}
# PowerSGD sends a tensor whole unless it shrinks by more than this.
POWER_SGD_LEAST_SAVING = 2

# For each bucket, the indices of its gradients.
Layout = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Gradient:
    shape: tuple[int, ...]
    dtype: str
    element_bytes: int

    @cached_property
    def elements(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def size_bytes(self) -> int:
        return self.elements * self.element_bytes


@dataclass(frozen=True)
class BucketRule:
    """How DDP's other settings affect its buckets."""

    # With find_unused_parameters, DDP keeps its first buckets, which follow the model's order.
    keeps_model_order: bool = False
    # torch.compile's first bucket has the default size, and no cap may be below that.
    least_cap_bytes: int = 0

    def allows(self, cap: Chunk) -> bool:
        return isinstance(cap, str) or min(_limits(cap)) >= self.least_cap_bytes


def bucket_layout(gradients: Sequence[Gradient], cap: Chunk, rule: BucketRule) -> Layout:
    """The buckets, in the order in which they are sent.

    `gradients` are in the order in which DDP sends them with one bucket per tensor: as they become
    ready, or with find_unused_parameters, in the reverse of the model's order.
    """
    positions = range(len(gradients))
    if rule.keeps_model_order:
        buckets = sorted(_fill(gradients, positions[::-1], _limits(cap)), key=max)
    else:
        buckets = _fill(gradients, positions, _limits(cap))
    return tuple(map(tuple, buckets))


def layout_bytes(gradients: Sequence[Gradient], layout: Layout) -> tuple[int, ...]:
    return tuple(sum(gradients[position].size_bytes for position in bucket) for bucket in layout)


def _limits(cap: Chunk) -> Sequence[float]:
    if isinstance(cap, str):
        return (
            (DEFAULT_FIRST_BUCKET_BYTES, DEFAULT_BUCKET_BYTES) if cap == "default" else [math.inf]
        )
    # A cap of 0 is passed as one byte.
    return [max(one, 1) for one in (cap if isinstance(cap, tuple) else [cap])]


def _fill(gradients: Sequence[Gradient], order: range, limits: Sequence[float]) -> list[list[int]]:
    """A bucket closes when it reaches its limit. Dtypes fill separately; the last limit repeats."""
    closed: list[list[int]] = []
    filling: dict[str, list[int]] = {}
    room_bytes: dict[str, float] = {}
    count: Counter[str] = Counter()
    for position in order:
        dtype = gradients[position].dtype
        filling.setdefault(dtype, []).append(position)
        room_bytes[dtype] = room_bytes.get(dtype, limits[0]) - gradients[position].size_bytes
        if room_bytes[dtype] <= 0:
            closed.append(filling[dtype])
            count[dtype] += 1
            filling[dtype], room_bytes[dtype] = [], limits[min(count[dtype], len(limits) - 1)]
    # DDP takes the unfilled buckets from a hash table, which yields the last dtype seen first.
    return closed + [bucket for bucket in reversed(filling.values()) if bucket]


def power_sgd_rank(compress: str | None) -> int | None:
    """The rank of PowerSGD's approximation; None for any other compression."""
    name, _, rank = (compress or "").partition(":")
    return int(rank or 1) if name == POWER_SGD else None


def wire_messages(bucket: Sequence[Gradient], compress: str | None) -> list[Gradient]:
    """The tensors that are all-reduced for one bucket."""
    dtype, element_bytes = bucket[0].dtype, bucket[0].element_bytes
    if compress in _CAST_TO:
        dtype, element_bytes = _CAST_TO[compress], 2
    rank = power_sgd_rank(compress)
    lengths = _low_rank_lengths(bucket, rank) if rank else [sum(one.elements for one in bucket)]
    return [Gradient((length,), dtype, element_bytes) for length in lengths]


def _low_rank_lengths(bucket: Sequence[Gradient], most_rank: int) -> list[int]:
    """PowerSGD's three messages: the tensors sent whole, the left factors, the right factors."""
    whole = left = right = 0
    for gradient in bucket:
        rows, columns = math.prod(gradient.shape[:1]), math.prod(gradient.shape[1:])
        rank = min(rows, columns, most_rank)
        if POWER_SGD_LEAST_SAVING * (rows + columns) * rank < gradient.elements:
            left, right = left + rows * rank, right + columns * rank
        else:
            whole += gradient.elements
    return [whole, left, right]
