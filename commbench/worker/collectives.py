"""Each collective: its buffers, its call, and what it must leave behind."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from commbench.spec.plan import Case
from commbench.worker.patterns import CheckData, Pattern

_OPS = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
    "avg": dist.ReduceOp.AVG,
}

# A stretch of output, the pattern that it must hold, and from which offset.
Expected = tuple[torch.Tensor, Pattern, int]


@dataclass(frozen=True)
class Transfer:
    """One chunk's collective. `source` and `result` are one tensor where it works in place."""

    source: torch.Tensor
    result: torch.Tensor
    # Takes async_op.
    start: Callable[..., Any]
    expected: Callable[[], Iterable[Expected]]


@dataclass(frozen=True)
class Chunk:
    """A stretch of the full buffer, and for a sharded collective this rank's share of as much."""

    full: torch.Tensor
    share: torch.Tensor
    case: Case
    rank: int
    data: CheckData


def _allreduce(chunk: Chunk) -> Transfer:
    full = chunk.full
    start = partial(dist.all_reduce, full, op=_OPS[str(chunk.case.op)])
    return Transfer(full, full, start, lambda: [(full, chunk.data.reduced(), offset_of(full))])


def _broadcast(chunk: Chunk) -> Transfer:
    full, root = chunk.full, chunk.case.root or 0
    source = full if chunk.rank == root else full[:0]
    start = partial(dist.broadcast, full, src=root)
    return Transfer(
        source, full, start, lambda: [(full, chunk.data.sent_by(root), offset_of(full))]
    )


def _allgather(chunk: Chunk) -> Transfer:
    def expected() -> Iterable[Expected]:
        for rank, part in enumerate(chunk.full.split(len(chunk.share))):
            yield part, chunk.data.sent_by(rank), offset_of(chunk.share)

    call = _newest("all_gather_single", "all_gather_into_tensor")
    return Transfer(chunk.share, chunk.full, partial(call, chunk.full, chunk.share), expected)


def _reduce_scatter(chunk: Chunk) -> Transfer:
    call = _newest("reduce_scatter_single", "reduce_scatter_tensor")
    start = partial(call, chunk.share, chunk.full, op=_OPS[str(chunk.case.op)])
    offset = offset_of(chunk.full) + chunk.rank * len(chunk.share)
    return Transfer(
        chunk.full, chunk.share, start, lambda: [(chunk.share, chunk.data.reduced(), offset)]
    )


TRANSFERS: dict[str, Callable[[Chunk], Transfer]] = {
    "allreduce": _allreduce,
    "broadcast": _broadcast,
    "allgather": _allgather,
    "reduce-scatter": _reduce_scatter,
}


def offset_of(view: torch.Tensor) -> int:
    return int(view.storage_offset())


def _newest(name: str, older_name: str) -> Any:
    """Recent PyTorch renamed these calls, and warns under the older name."""
    return getattr(dist, name, None) or getattr(dist, older_name)
