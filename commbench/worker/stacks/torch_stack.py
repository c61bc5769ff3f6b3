"""Gloo and NCCL, through torch.distributed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from commbench.benchmarks.collectives.buffers import Transfer
from commbench.core.collectives import EXCHANGES
from commbench.core.plan import Case
from commbench.worker.position import count_calls_of
from commbench.worker.stacks.stack import Call, Handle, Handles, Team

_OPS = {
    "prod": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
    "avg": dist.ReduceOp.AVG,
}
# The first name that this torch has is used: it warns under the older ones.
_FUNCTIONS = {
    "allreduce": ("all_reduce",),
    "broadcast": ("broadcast",),
    "reduce": ("reduce",),
    "allgather": ("all_gather_single", "all_gather_into_tensor"),
    "reduce-scatter": ("reduce_scatter_single", "reduce_scatter_tensor"),
    "alltoall": ("all_to_all_single",),
}


def function_for(collective: str) -> Any:
    return next(getattr(dist, name) for name in _FUNCTIONS[collective] if hasattr(dist, name))


@dataclass(frozen=True)
class TorchStack:
    # Set for NCCL.
    gpu_index: int | None = None
    timeout: timedelta | None = None

    def versions(self) -> dict[str, str]:
        if self.gpu_index is None:
            return {}
        return {"nccl": ".".join(map(str, torch.cuda.nccl.version()))}

    def split(self, groups: Sequence[Sequence[int]]) -> Any:
        # A new group would otherwise wait half an hour for a rank that is gone.
        own, _ = dist.new_subgroups_by_enumeration(list(map(list, groups)), timeout=self.timeout)
        count_calls_of(own)
        return own

    def barrier(self, group: Any = None) -> None:
        if self.gpu_index is None:
            dist.barrier(group)
        else:
            dist.barrier(group, device_ids=[self.gpu_index])

    def call(self, case: Case, transfer: Transfer, team: Team) -> Call:
        source, result = transfer.source, transfer.result
        if case.benchmark in EXCHANGES:
            return Call.awaiting(partial(self.exchange, team, source, result))
        in_place = source is result or case.benchmark == "broadcast"
        # Defaults are left out: torch's wrappers take microseconds to pass keywords on.
        settings: dict[str, Any] = (
            {"op": _OPS[str(case.op)]} if case.op not in (None, "sum") else {}
        )
        if team.group is not None:
            settings["group"] = team.group
        if case.root is not None:
            settings["dst" if case.op else "src"] = team.members[case.root]
        tensors = (result,) if in_place else (result, source)
        call = partial(function_for(case.benchmark), *tensors, **settings)
        return Call(call, partial(call, async_op=True))

    def exchange(self, team: Team, sent: torch.Tensor, received: torch.Tensor) -> Handle:
        before, after = team.neighbours
        calls = [
            dist.P2POp(call, tensor, team.members[peer], team.group)
            for call, tensor, peer in ((dist.irecv, received, before), (dist.isend, sent, after))
            if len(tensor)
        ]
        # As one batch: NCCL would deadlock on a ring of single sends.
        return Handles(dist.batch_isend_irecv(calls) if calls else ())

    def finish(self) -> None:
        """Tearing down a process group can wait for ever on a peer that is gone."""
