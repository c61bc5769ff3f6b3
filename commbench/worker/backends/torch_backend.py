"""Gloo and NCCL, through torch.distributed."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from commbench.core.collective import Collective
from commbench.worker.backends.backend import (
    Backend,
    Handle,
    Handles,
    Operation,
    PreparedCall,
    ProcessGroup,
)
from commbench.worker.position import count_calls_of

_OPS = {
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
    "avg": dist.ReduceOp.AVG,
}


def function_for(collective: Collective) -> Any:
    return next(getattr(dist, name) for name in collective.torch if hasattr(dist, name))


@dataclass(frozen=True)
class TorchBackend(Backend):
    # Set for NCCL.
    gpu_index: int | None = None
    timeout: timedelta | None = None

    @property
    def enqueues(self) -> bool:
        return self.gpu_index is not None

    def split(self, groups: Sequence[Sequence[int]]) -> Any:
        # A new group would otherwise wait half an hour for a rank that is gone.
        own, _ = dist.new_subgroups_by_enumeration(list(map(list, groups)), timeout=self.timeout)
        count_calls_of(own)
        return own

    def barrier(self, handle: Any = None) -> None:
        if self.gpu_index is None:
            dist.barrier(handle)
        else:
            dist.barrier(handle, device_ids=[self.gpu_index])

    def call(self, operation: Operation, group: ProcessGroup) -> PreparedCall:
        collective, source, result = operation.collective, operation.source, operation.result
        if collective.point_to_point:
            return PreparedCall.awaiting(partial(self.exchange, group, source, result))
        # Defaults are omitted: torch's wrappers take microseconds to forward keyword arguments.
        settings: dict[str, Any] = {"op": _OPS[operation.op]} if operation.op in _OPS else {}
        if group.handle is not None:
            settings["group"] = group.handle
        if operation.root is not None:
            settings["dst" if collective.root_receives else "src"] = group.members[operation.root]
        tensors: Sequence[Any] = result, source
        if collective.lists_shards:
            shard, full = (source, result) if collective.root_receives else (result, source)
            tensors = shard, list(full.chunk(group.size)) if group.rank == operation.root else None
        elif source is result or collective.single_buffer:
            tensors = (result,)
        call = partial(function_for(collective), *tensors, **settings)
        return PreparedCall(call, partial(call, async_op=True))

    def exchange(self, group: ProcessGroup, sent: torch.Tensor, received: torch.Tensor) -> Handle:
        before, after = group.neighbors
        calls = [
            dist.P2POp(call, tensor, group.members[peer], group.handle)
            for call, tensor, peer in ((dist.irecv, received, before), (dist.isend, sent, after))
            if len(tensor)
        ]
        # As one batch: NCCL would deadlock on a ring of single sends.
        return Handles(dist.batch_isend_irecv(calls) if calls else ())
