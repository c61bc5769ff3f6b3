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
from commbench.worker.peers import Team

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
    """A stretch of the full buffer, and the matching stretch of the second one, if any."""

    full: torch.Tensor
    second: torch.Tensor
    case: Case
    team: Team
    data: CheckData


def _allreduce(chunk: Chunk) -> Transfer:
    full = chunk.full
    start = partial(dist.all_reduce, full, op=_OPS[str(chunk.case.op)], group=chunk.team.group)
    return Transfer(full, full, start, lambda: [(full, chunk.data.reduced(), offset_of(full))])


def _broadcast(chunk: Chunk) -> Transfer:
    full, team, root = chunk.full, chunk.team, chunk.case.root or 0
    source = full if team.rank == root else full[:0]
    start = partial(dist.broadcast, full, src=team.members[root], group=team.group)
    return Transfer(
        source, full, start, lambda: [(full, chunk.data.sent_by(root), offset_of(full))]
    )


def _reduce(chunk: Chunk) -> Transfer:
    full, team, root = chunk.full, chunk.team, chunk.case.root or 0
    op = _OPS[str(chunk.case.op)]
    start = partial(dist.reduce, full, dst=team.members[root], op=op, group=team.group)
    # What the other ranks are left with is not defined.
    results = [full] * (team.rank == root)
    return Transfer(
        full, full, start, lambda: [(one, chunk.data.reduced(), offset_of(one)) for one in results]
    )


def _allgather(chunk: Chunk) -> Transfer:
    full, part = chunk.full, chunk.second
    call = _newest("all_gather_single", "all_gather_into_tensor")
    start = partial(call, full, part, group=chunk.team.group)
    return Transfer(part, full, start, partial(_one_part_from_each, chunk, full, offset_of(part)))


def _reduce_scatter(chunk: Chunk) -> Transfer:
    full, part = chunk.full, chunk.second
    call = _newest("reduce_scatter_single", "reduce_scatter_tensor")
    start = partial(call, part, full, op=_OPS[str(chunk.case.op)], group=chunk.team.group)
    offset = offset_of(full) + chunk.team.rank * len(part)
    return Transfer(full, part, start, lambda: [(part, chunk.data.reduced(), offset)])


def _alltoall(chunk: Chunk) -> Transfer:
    full, received, team = chunk.full, chunk.second, chunk.team
    start = partial(dist.all_to_all_single, received, full, group=team.group)
    offset = offset_of(full) + team.rank * len(full) // team.size
    return Transfer(full, received, start, partial(_one_part_from_each, chunk, received, offset))


def _sendrecv(chunk: Chunk) -> Transfer:
    full, received, team = chunk.full, chunk.second, chunk.team
    before, after = (team.rank - 1) % team.size, (team.rank + 1) % team.size
    # As one batch: NCCL would deadlock on a ring of single sends.
    calls = [
        dist.P2POp(dist.irecv, received, team.members[before], team.group),
        dist.P2POp(dist.isend, full, team.members[after], team.group),
    ]

    def start(async_op: bool) -> _Batch | None:
        batch = _Batch(dist.batch_isend_irecv(calls))
        if async_op:
            return batch
        batch.wait()
        return None

    return Transfer(
        full, received, start, lambda: [(received, chunk.data.sent_by(before), offset_of(full))]
    )


@dataclass(frozen=True)
class _Batch:
    handles: list[dist.Work]

    def wait(self) -> None:
        for handle in self.handles:
            handle.wait()


def _one_part_from_each(chunk: Chunk, result: torch.Tensor, offset: int) -> Iterable[Expected]:
    for rank, part in enumerate(result.split(len(result) // chunk.team.size)):
        yield part, chunk.data.sent_by(rank), offset


TRANSFERS: dict[str, Callable[[Chunk], Transfer]] = {
    "allreduce": _allreduce,
    "broadcast": _broadcast,
    "allgather": _allgather,
    "reduce-scatter": _reduce_scatter,
    "reduce": _reduce,
    "alltoall": _alltoall,
    "sendrecv": _sendrecv,
}


def offset_of(view: torch.Tensor) -> int:
    return int(view.storage_offset())


def _newest(name: str, older_name: str) -> Any:
    """Recent PyTorch renamed these calls, and warns under the older name."""
    return getattr(dist, name, None) or getattr(dist, older_name)
