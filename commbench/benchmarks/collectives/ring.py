"""The four main collectives as rings of point-to-point calls, pipelined over chunks.

A ring is a generator of steps. Each step sends a tensor to the next rank and receives one from the
previous rank; the generator continues once both have completed.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from commbench.worker.backends.backend import Handle, Operation

# What to send and where to receive. An empty tensor means no message.
Step = tuple[torch.Tensor, torch.Tensor]
Steps = Iterator[Step]
Exchange = Callable[[torch.Tensor, torch.Tensor], Handle]

_COMBINE: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}


def run_rings(rings: Iterable[Steps], exchange: Exchange) -> None:
    """While one chunk is being reduced, the others are in flight.

    Every rank advances the rings in the same order, and a ring has the same number of steps on all
    ranks. So messages match in order, and no rank waits for one that its neighbor will not post.
    """
    under_way: deque[tuple[Steps, Handle]] = deque()

    def advance(steps: Steps) -> None:
        if (step := next(steps, None)) is not None:
            under_way.append((steps, exchange(*step)))

    for steps in rings:
        advance(steps)
    while under_way:
        steps, handle = under_way.popleft()
        handle.wait()
        advance(steps)


def ring(operation: Operation, scratch: torch.Tensor, rank: int, size: int) -> Steps:
    """`scratch` belongs to this chunk, and must fit one rank's part of a reduction."""
    source, result, op = operation.source, operation.result, str(operation.op)
    name = operation.collective.name
    if name == "allreduce":
        return _all_reduce(result, scratch, op, rank, size)
    if name == "reduce-scatter":
        return _reduce_scatter(result, source, scratch, op, rank, size)
    if name == "allgather":
        return _all_gather(result, source, rank, size)
    return _broadcast(result, operation.root or 0, rank, size)


def _all_reduce(data: torch.Tensor, scratch: torch.Tensor, op: str, rank: int, size: int) -> Steps:
    parts = data.tensor_split(size)
    for step in range(1, size):
        own = parts[(rank - step - 1) % size]
        received = scratch[: len(own)]
        yield parts[(rank - step) % size], received
        _COMBINE[op](own, received, out=own)
    if op == "avg":
        parts[rank].div_(size)
    yield from _pass_around(parts, rank)


def _reduce_scatter(
    result: torch.Tensor, data: torch.Tensor, scratch: torch.Tensor, op: str, rank: int, size: int
) -> Steps:
    """Leaves `data` as it is."""
    parts = data.tensor_split(size)
    partial = parts[(rank - 1) % size]
    for step in range(1, size):
        # The two buffers alternate, so that the last step writes to `result`.
        received = result if (size - step) % 2 else scratch[: len(result)]
        yield partial, received
        partial = _COMBINE[op](received, parts[(rank - step - 1) % size], out=received)
    if size == 1:
        result.copy_(data)
    if op == "avg":
        result.div_(size)


def _all_gather(result: torch.Tensor, own: torch.Tensor, rank: int, size: int) -> Steps:
    parts = list(result.tensor_split(size))
    place, parts[rank] = parts[rank], own
    yield from _pass_around(parts, rank)
    place.copy_(own)


def _broadcast(data: torch.Tensor, root: int, rank: int, size: int) -> Steps:
    nothing, distance = data[:0], (rank - root) % size
    if size > 1:
        yield nothing, data if distance > 0 else nothing
        yield data if distance < size - 1 else nothing, nothing


def _pass_around(parts: Sequence[torch.Tensor], rank: int) -> Steps:
    """Each rank starts with its own part, and ends with all parts."""
    for step in range(len(parts) - 1):
        yield parts[(rank - step) % len(parts)], parts[(rank - step - 1) % len(parts)]
