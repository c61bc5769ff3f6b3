"""MPI, through mpi4py. It works on the tensors' own memory."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import mpi4py
import torch

from commbench.core.backends import MPI_LIBRARY_ADVICE
from commbench.core.errors import UsageError
from commbench.worker.backends.backend import (
    Backend,
    Handle,
    Handles,
    Operation,
    Pending,
    PreparedCall,
    ProcessGroup,
)


class MpiBackend(Backend):
    def __init__(self, rank: int, size: int) -> None:
        # One thread makes all calls, so the library can do without its locks.
        mpi4py.rc.thread_level = "funneled"
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise UsageError(f"mpi4py finds no MPI library. {MPI_LIBRARY_ADVICE}") from error
        if MPI.COMM_WORLD.size != size:
            raise UsageError(
                f"MPI counts {MPI.COMM_WORLD.size} of the {size} ranks. The launcher and mpi4py "
                "must use the same MPI library; srun may need --mpi=pmix."
            )
        self._mpi = MPI
        self._rank = rank
        self._world = MPI.COMM_WORLD.Split(0, rank)

    def versions(self) -> dict[str, str]:
        name, version = self._mpi.get_vendor()
        return {"mpi": f"{name} {'.'.join(map(str, version))}", "mpi4py": mpi4py.__version__}

    def split(self, groups: Sequence[Sequence[int]]) -> Any:
        own = next(index for index, ranks in enumerate(groups) if self._rank in ranks)
        return self._world.Split(own, self._rank)

    def barrier(self, handle: Any = None) -> None:
        (handle or self._world).Barrier()

    def call(self, operation: Operation, group: ProcessGroup) -> PreparedCall:
        handle = group.handle or self._world
        source, result = map(self._buffer, (operation.source, operation.result))
        if operation.collective.point_to_point:
            before, after = _neighbors(group)
            run = partial(handle.Sendrecv, source, after, 0, result, before, 0)
            return PreparedCall(
                run, partial(self.exchange, group, operation.source, operation.result)
            )
        arguments = [result] if operation.collective.single_buffer else [source, result]
        arguments += [getattr(self._mpi, operation.op.upper())] if operation.op else []
        arguments += [] if operation.root is None else [operation.root]
        # Each method also has a non-blocking form, such as Iallreduce.
        name = str(operation.collective.mpi)
        start = partial(getattr(handle, f"I{name.lower()}"), *arguments)
        return PreparedCall(
            partial(getattr(handle, name), *arguments), lambda: Pending(start().Wait)
        )

    def exchange(self, group: ProcessGroup, sent: torch.Tensor, received: torch.Tensor) -> Handle:
        handle, (before, after) = group.handle or self._world, _neighbors(group)
        calls = (handle.Irecv, received, before), (handle.Isend, sent, after)
        requests = [call(self._buffer(data), peer) for call, data, peer in calls if len(data)]
        return Handles([Pending(request.Wait) for request in requests])

    def finish(self) -> None:
        self._mpi.Finalize()

    def _buffer(self, tensor: torch.Tensor) -> Any:
        """Looks up the data type now, so that timed calls do not."""
        # MPI has no 16-bit floats, but can move their bits.
        is_half = tensor.dtype in (torch.float16, torch.bfloat16)
        array = (tensor.view(torch.int16) if is_half else tensor).numpy()
        return [self._mpi.buffer(array), self._mpi.Datatype.fromcode(array.dtype.char)]


def _neighbors(group: ProcessGroup) -> Sequence[int]:
    """A group with no communicator of its own uses the ranks of the world communicator."""
    return group.neighbors if group.handle else [group.members[place] for place in group.neighbors]
