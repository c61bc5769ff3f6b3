"""Counts, replays or disables the transfers of a step, whichever library starts them.

FSDP, DTensor, pipelining and DDP all call the operators of torch's `c10d` library, which this
module intercepts. The full step is timed without interception.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]
from torch.utils._pytree import tree_map_only

from commbench.benchmarks.collectives.table import COLLECTIVES
from commbench.benchmarks.steps.spec import Traffic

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
class _Call:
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
def _intercept(handle: Callable[[_Call], Any]) -> Iterator[None]:
    def kernel(name: str, keys: Any, *arguments: Any) -> Any:
        if name in _UNKNOWN:
            raise RuntimeError(f"the model calls {name} itself, which commbench cannot count")
        operator = getattr(torch.ops.c10d, name).default
        return handle(_Call(_OPERATORS[name], operator, keys, arguments))

    with torch.library._scoped_library("c10d", "IMPL") as library:
        for name in (*_OPERATORS, *_UNKNOWN):
            library.impl(name, partial(kernel, name), _KEY.name, with_keyset=True)
        yield


@dataclass(frozen=True)
class _TensorSpec:
    """Replaces a tensor in a recorded call."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Recording:
    """The transfers of one step on this rank."""

    def __init__(self) -> None:
        self._calls: Counter[str] = Counter()
        self._sent_bytes: Counter[str] = Counter()
        self._script: list[tuple[Any, Sequence[Any]]] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        with _intercept(self._note):
            yield

    def traffic(self) -> tuple[Traffic, ...]:
        named = sorted(self._calls.keys() - {RECEIVE})
        return tuple(Traffic(name, self._calls[name], self._sent_bytes[name]) for name in named)

    def replay(self) -> Callable[[], None]:
        """Runs the same collectives on zeros, in sequence. Does not support sends and receives."""

        @cache
        def zeros(place: int, room: _TensorSpec) -> torch.Tensor:
            return torch.zeros(room.shape, dtype=room.dtype, device=room.device)

        calls = [
            partial(
                operator,
                *(
                    tree_map_only(_TensorSpec, partial(zeros, n), one)
                    for n, one in enumerate(arguments)
                ),
            )
            for operator, arguments in self._script
        ]

        def run() -> None:
            for call in calls:
                result = call()
                # NCCL returns no Work for a blocking call.
                if work := dist.Work.unbox(result[-1] if isinstance(result, tuple) else result):
                    work.wait()

        return run

    def _note(self, call: _Call) -> Any:
        self._calls[call.collective] += 1
        self._sent_bytes[call.collective] += call.sent_bytes()
        specs = tree_map_only(
            torch.Tensor, lambda one: _TensorSpec(one.shape, one.dtype, one.device), call.arguments
        )
        self._script.append((call.operator, specs))
        return call.proceed()


class NoComm:
    """Runs a step with no communication. Its results are wrong, but it computes as much."""

    def __init__(self) -> None:
        self._noise: dict[torch.dtype, torch.Tensor] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        with _intercept(self._skip):
            yield

    def _skip(self, call: _Call) -> Any:
        outputs = call.tensors(0)
        if call.collective in (SEND, RECEIVE):
            # One value is still sent, so that a rank waits for the work that it depends on.
            token = outputs[0].detach().as_strided((1,), (1,))
            return call.proceed([token if call.collective == SEND else torch.empty_like(token)])
        # New memory may contain NaNs or denormals, which change the compute speed, and filling it
        # would count as compute. So outputs alias memory that already has ordinary values.
        with torch.no_grad():
            if call.collective == "reduce-scatter":
                for output, source in zip(outputs, call.tensors(1), strict=True):
                    _alias(output, source)
            elif call.collective in ("allgather", "alltoall"):
                for output in outputs:
                    _alias(output, self._noise_for(output))
        done: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        done.set_result(outputs)
        work = _create_work_from_future(done).boxed()
        return (call.arguments[0], work) if len(call.operator._schema.returns) == 2 else work

    def _noise_for(self, output: torch.Tensor) -> torch.Tensor:
        noise = self._noise.get(output.dtype)
        if noise is None or noise.numel() < output.numel():
            noise = self._noise[output.dtype] = torch.empty_like(output).normal_(std=0.02)
        return noise


def _alias(tensor: torch.Tensor, source: torch.Tensor) -> None:
    tensor.set_(source.untyped_storage(), source.storage_offset(), tensor.shape, tensor.stride())
