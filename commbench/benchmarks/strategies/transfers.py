"""Counts, replays or disables the transfers of a step, whichever library starts them.

The full step is timed without this interception.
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

from commbench.benchmarks.steps.interception import RECEIVE, SEND, TransferCall, intercept
from commbench.benchmarks.steps.spec import Traffic

_ORDINARY_BYTE = 0x3B


@dataclass(frozen=True)
class _TensorSpec:
    """Replaces a tensor in a recorded call."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class StepTransfers:
    """The transfers of one step on this rank."""

    def __init__(self) -> None:
        self._calls: Counter[str] = Counter()
        self._sent_bytes: Counter[str] = Counter()
        self._script: list[tuple[Any, Sequence[Any]]] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        with intercept(self._note):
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

    def _note(self, call: TransferCall) -> Any:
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
        # A shard that aliases a reduce-scatter's input keeps the unsharded gradients alive.
        self.has_room = True

    @contextmanager
    def active(self) -> Iterator[None]:
        with intercept(self._skip):
            yield

    def _skip(self, call: TransferCall) -> Any:
        outputs = call.tensors(0)
        if call.collective in (SEND, RECEIVE):
            # One value is still sent, so that a rank waits for the work that it depends on.
            token = outputs[0].detach().as_strided((1,), (1,))
            if call.collective == RECEIVE:
                token = _receive_buffer(token.dtype, token.device)
            return call.proceed([token])
        # New memory may contain NaNs or denormals, which change the compute speed, and filling it
        # would count as compute. So outputs alias memory that already has ordinary values.
        with torch.no_grad():
            if call.collective == "reduce-scatter":
                for output, source in zip(outputs, call.tensors(1), strict=True):
                    if self.has_room:
                        _alias(output, source)
                    else:
                        output.copy_(source.flatten()[: output.numel()].view_as(output))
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
            noise = self._noise[output.dtype] = torch.empty_like(output)
            if noise.is_floating_point():
                noise.normal_(std=0.02)
            else:
                # FSDP gathers weights of several types as bytes. These are ordinary in every type.
                noise.view(torch.uint8).fill_(_ORDINARY_BYTE)
        return noise


@cache
def _receive_buffer(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Never freed: in a batch, NCCL starts a receive only after its call has returned."""
    return torch.empty(1, dtype=dtype, device=device)


def _alias(tensor: torch.Tensor, source: torch.Tensor) -> None:
    tensor.set_(source.untyped_storage(), source.storage_offset(), tensor.shape, tensor.stride())
