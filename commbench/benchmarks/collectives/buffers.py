"""Each collective's buffers and its expected result, for any backend."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from commbench.benchmarks.collectives.case import RING, CollectiveCase
from commbench.benchmarks.collectives.patterns import CheckData, Pattern
from commbench.worker.backends.backend import Operation

# A slice of the output, the pattern that it must contain, and the offset into that pattern.
Expected = tuple[torch.Tensor, Pattern, int]


@dataclass(frozen=True)
class Chunk:
    """A slice of the full buffer, and the matching slice of the second buffer, if there is one."""

    full: torch.Tensor
    second: torch.Tensor
    case: CollectiveCase
    # This rank's index within its group.
    rank: int
    data: CheckData


# A chunk's source and result, which are one tensor if it is in place, and what the result must be.
Buffers = tuple[torch.Tensor, torch.Tensor, Callable[[], Iterable[Expected]]]


def _allreduce(chunk: Chunk) -> Buffers:
    # A ring works in place, even on a backend whose own call does not.
    result = chunk.second if len(chunk.second) and chunk.case.algo != RING else chunk.full
    return chunk.full, result, lambda: [(result, chunk.data.reduced(), offset_of(result))]


def _reduce(chunk: Chunk) -> Buffers:
    source, result, expected = _allreduce(chunk)
    # The result on the other ranks is undefined.
    return source, result, expected if chunk.rank == chunk.case.root else tuple


def _broadcast(chunk: Chunk) -> Buffers:
    full, root = chunk.full, chunk.case.root or 0
    source = full if chunk.rank == root else full[:0]
    return source, full, lambda: [(full, chunk.data.sent_by(root), offset_of(full))]


def _allgather(chunk: Chunk) -> Buffers:
    full, part = chunk.full, chunk.second
    return part, full, lambda: _one_part_from_each(chunk, full, offset_of(part))


def _reduce_scatter(chunk: Chunk) -> Buffers:
    full, part = chunk.full, chunk.second
    offset = offset_of(full) + chunk.rank * len(part)
    return full, part, lambda: [(part, chunk.data.reduced(), offset)]


def _gather(chunk: Chunk) -> Buffers:
    part, full, expected = _allgather(chunk)
    return part, full, expected if chunk.rank == chunk.case.root else tuple


def _scatter(chunk: Chunk) -> Buffers:
    full, part = chunk.full, chunk.second
    offset = offset_of(full) + chunk.rank * len(part)
    return full, part, lambda: [(part, chunk.data.sent_by(chunk.case.root or 0), offset)]


def _alltoall(chunk: Chunk) -> Buffers:
    full, received = chunk.full, chunk.second
    offset = offset_of(full) + chunk.rank * len(full) // chunk.data.ranks
    return full, received, lambda: _one_part_from_each(chunk, received, offset)


def _sendrecv(chunk: Chunk) -> Buffers:
    full, received, before = chunk.full, chunk.second, (chunk.rank - 1) % chunk.data.ranks
    return full, received, lambda: [(received, chunk.data.sent_by(before), offset_of(full))]


def _one_part_from_each(chunk: Chunk, result: torch.Tensor, offset: int) -> Iterable[Expected]:
    for rank, part in enumerate(result.tensor_split(chunk.data.ranks)):
        yield part, chunk.data.sent_by(rank), offset


_BUFFERS: dict[str, Callable[[Chunk], Buffers]] = {
    "allreduce": _allreduce,
    "broadcast": _broadcast,
    "allgather": _allgather,
    "reduce-scatter": _reduce_scatter,
    "reduce": _reduce,
    "alltoall": _alltoall,
    "sendrecv": _sendrecv,
    "gather": _gather,
    "scatter": _scatter,
}


@dataclass(frozen=True)
class Transfer(Operation):
    expected: Callable[[], Iterable[Expected]]


def transfer_of(chunk: Chunk) -> Transfer:
    case = chunk.case
    return Transfer(case.collective, case.op, case.root, *_BUFFERS[case.collective.name](chunk))


def offset_of(view: torch.Tensor) -> int:
    return int(view.storage_offset())
