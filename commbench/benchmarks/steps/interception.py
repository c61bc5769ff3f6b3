"""Intercepts the operators of torch's `c10d` library, through which every transfer goes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from commbench.core.collectives import COLLECTIVES

SEND, RECEIVE = "send", "receive"
_OPERATORS = {
    "allreduce_": "allreduce",
    "allreduce_coalesced_": "allreduce",
    "broadcast_": "broadcast",
    "reduce_": "reduce",
    "_allgather_base_": "allgather",
    "allgather_into_tensor_coalesced_": "allgather",
    "_reduce_scatter_base_": "reduce-scatter",
    "reduce_scatter_tensor_coalesced_": "reduce-scatter",
    "alltoall_base_": "alltoall",
    "send": SEND,
    "recv_": RECEIVE,
}
# No strategy calls these. If a model does, that is an error, so that nothing goes uncounted.
_UNKNOWN = ("allgather_", "allgather_coalesced_", "reduce_scatter_", "alltoall_", "gather_")
# Every call has this dispatch key, and torch registers no kernel for these operators under it.
_KEY = torch._C.DispatchKey.BackendSelect
_KEYS_AFTER = torch._C._dispatch_keyset_full_after(_KEY)


@dataclass(frozen=True)
class TransferCall:
    collective: str
    operator: Any
    keys: Any
    arguments: tuple[Any, ...]

    def proceed(self, *first: Any) -> Any:
        """Makes the real call, with `first` in place of its first arguments."""
        arguments = (*first, *self.arguments[len(first) :])
        return self.operator.redispatch(self.keys & _KEYS_AFTER, *arguments)

    def tensors(self, place: int) -> list[torch.Tensor]:
        found = self.arguments[place]
        return found if isinstance(found, list) else [found]

    def sent_bytes(self) -> int:
        has_output = self.collective in ("allgather", "reduce-scatter", "alltoall")
        group = dist.ProcessGroup.unbox(self.arguments[1 + has_output])
        full = self.tensors(int(self.collective in ("reduce-scatter", "alltoall")))
        size_bytes = sum(tensor.nbytes for tensor in full)
        if self.collective in (SEND, RECEIVE):
            return size_bytes * (self.collective == SEND)
        if self.collective == "broadcast":
            return size_bytes * (self.arguments[2] == group.rank() and group.size() > 1)
        if self.collective == "reduce":
            return size_bytes * int(self.arguments[3] != group.rank())
        if self.collective == "alltoall" and (splits := self.arguments[4]):
            return size_bytes - int(size_bytes * splits[group.rank()] // sum(splits))
        return round(size_bytes * COLLECTIVES[self.collective].bus_factor(group.size()))


@contextmanager
def intercept(handle: Callable[[TransferCall], Any], only: str | None = None) -> Iterator[None]:
    """`handle` takes the place of every operator, or of those of `only` one collective."""

    def kernel(name: str, keys: Any, *arguments: Any) -> Any:
        if name in _UNKNOWN:
            raise RuntimeError(f"the model calls {name} itself, which commbench cannot count")
        operator = getattr(torch.ops.c10d, name).default
        return handle(TransferCall(_OPERATORS[name], operator, keys, arguments))

    with torch.library._scoped_library("c10d", "IMPL") as library:
        for name in (*_OPERATORS, *_UNKNOWN):
            if only in (None, _OPERATORS.get(name, name)):
                library.impl(name, partial(kernel, name), _KEY.name, with_keyset=True)
        yield
