"""The four main collectives as rings of point-to-point calls, pipelined over chunks.

A ring is a generator of steps. Each step sends a tensor to the next rank and receives one from the
previous rank; the generator continues once both have completed.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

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


def run_rings(chunks: Iterable[Steps], exchange: Exchange) -> None:
    """While one chunk is being reduced, the others are in flight.

    Every rank advances the rings in the same order. So messages match in order, and no rank waits
    for one that its neighbor will not post.
    """
    under_way: deque[tuple[Steps, Handle]] = deque()

    def advance(steps: Steps) -> None:
        if (step := next(steps, None)) is not None:
            under_way.append((steps, exchange(*step)))

    for steps in chunks:
        advance(steps)
    while under_way:
        steps, handle = under_way.popleft()
        handle.wait()
        advance(steps)


def rings(
    chunks: Sequence[Operation], scratches: Sequence[torch.Tensor], rank: int, size: int
) -> Iterable[Steps]:
    """Each chunk has its own scratch buffer, which must fit one rank's part of a reduction."""
    if chunks[0].collective.name == "broadcast":
        distance = (rank - (chunks[0].root or 0)) % size
        return _broadcast([chunk.result for chunk in chunks], distance, size)
    return (_ring(*pair, rank, size) for pair in zip(chunks, scratches, strict=True))


def _ring(operation: Operation, scratch: torch.Tensor, rank: int, size: int) -> Steps:
    source, result, op = operation.source, operation.result, str(operation.op)
    if operation.collective.name == "allreduce":
        return _all_reduce(result, scratch, op, rank, size)
    if operation.collective.name == "reduce-scatter":
        return _reduce_scatter(result, source, scratch, op, rank, size)
    return _all_gather(result, source, rank, size)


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


def _broadcast(chunks: Sequence[torch.Tensor], distance: int, size: int) -> list[Steps]:
    """A rank between the ends forwards each chunk while it receives the next.

    Those two must be one step, because NCCL runs a rank's steps one after the other.
    """
    nothing = chunks[0][:0]
    if size == 1:
        return []
    if distance == 0:
        return [iter([(chunk, nothing)]) for chunk in chunks]
    if distance == size - 1:
        return [iter([(nothing, chunk)]) for chunk in chunks]
    return [pairwise([nothing, *chunks, nothing])]


def _pass_around(parts: Sequence[torch.Tensor], rank: int) -> Steps:
    """Each rank starts with its own part, and ends with all parts."""
    for step in range(len(parts) - 1):
        yield parts[(rank - step) % len(parts)], parts[(rank - step - 1) % len(parts)]
