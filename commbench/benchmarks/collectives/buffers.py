"""Each collective's buffers, and what it must leave behind, whichever stack carries it out."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch

from commbench.benchmarks.collectives.patterns import CheckData, Pattern
from commbench.core.backends import RING
from commbench.core.collectives import EXCHANGES
from commbench.core.plan import Case

# A stretch of output, the pattern that it must hold, and from which offset.
Expected = tuple[torch.Tensor, Pattern, int]


@dataclass(frozen=True)
class Chunk:
    """A stretch of the full buffer, and the matching stretch of the second one, if any."""

    full: torch.Tensor
    second: torch.Tensor
    case: Case
    # This rank's place in its group.
    rank: int
    data: CheckData


@dataclass(frozen=True)
class Transfer:
    """One chunk's collective. `source` and `result` are one tensor where it works in place."""

    source: torch.Tensor
    result: torch.Tensor
    expected: Callable[[], Iterable[Expected]]


def _allreduce(chunk: Chunk) -> Transfer:
    # A ring works in place, also on a stack whose own call does not.
    result = chunk.second if len(chunk.second) and chunk.case.algo != RING else chunk.full
    return Transfer(chunk.full, result, lambda: [(result, chunk.data.reduced(), offset_of(result))])


def _reduce(chunk: Chunk) -> Transfer:
    transfer = _allreduce(chunk)
    # What the other ranks are left with is not defined.
    return transfer if chunk.rank == chunk.case.root else replace(transfer, expected=tuple)


def _broadcast(chunk: Chunk) -> Transfer:
    full, root = chunk.full, chunk.case.root or 0
    source = full if chunk.rank == root else full[:0]
    return Transfer(source, full, lambda: [(full, chunk.data.sent_by(root), offset_of(full))])


def _allgather(chunk: Chunk) -> Transfer:
    full, part = chunk.full, chunk.second
    return Transfer(part, full, lambda: _one_part_from_each(chunk, full, offset_of(part)))


def _reduce_scatter(chunk: Chunk) -> Transfer:
    full, part = chunk.full, chunk.second
    offset = offset_of(full) + chunk.rank * len(part)
    return Transfer(full, part, lambda: [(part, chunk.data.reduced(), offset)])


def _alltoall(chunk: Chunk) -> Transfer:
    full, received = chunk.full, chunk.second
    offset = offset_of(full) + chunk.rank * len(full) // chunk.data.ranks
    return Transfer(full, received, lambda: _one_part_from_each(chunk, received, offset))


def _sendrecv(chunk: Chunk) -> Transfer:
    full, received, before = chunk.full, chunk.second, (chunk.rank - 1) % chunk.data.ranks
    return Transfer(
        full, received, lambda: [(received, chunk.data.sent_by(before), offset_of(full))]
    )


def _one_part_from_each(chunk: Chunk, result: torch.Tensor, offset: int) -> Iterable[Expected]:
    for rank, part in enumerate(result.tensor_split(chunk.data.ranks)):
        yield part, chunk.data.sent_by(rank), offset


TRANSFERS: dict[str, Callable[[Chunk], Transfer]] = {
    "allreduce": _allreduce,
    "broadcast": _broadcast,
    "allgather": _allgather,
    "reduce-scatter": _reduce_scatter,
    "reduce": _reduce,
    "alltoall": _alltoall,
    **dict.fromkeys(EXCHANGES, _sendrecv),
}


def offset_of(view: torch.Tensor) -> int:
    return int(view.storage_offset())
