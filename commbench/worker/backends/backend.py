"""The interface that a communication library implements for its collectives to be timed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from commbench.core.collective import Collective


class Handle(Protocol):
    @property
    def wait(self) -> Callable[[], object]: ...


@dataclass(slots=True)
class Pending:
    """A handle for a library whose method to wait has another name."""

    wait: Callable[[], object]


@dataclass(frozen=True)
class Handles:
    handles: Sequence[Handle]

    def wait(self) -> None:
        for handle in self.handles:
            handle.wait()


@dataclass(frozen=True)
class ProcessGroup:
    """The ranks that take part in a collective with this one."""

    members: Sequence[int]
    # This rank's index among the members.
    rank: int
    # The library's process group or communicator; None for the default one.
    handle: Any

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def neighbors(self) -> tuple[int, int]:
        """The indices of the previous and the next rank in a ring."""
        return (self.rank - 1) % self.size, (self.rank + 1) % self.size


@dataclass(frozen=True)
class Operation:
    """One collective on given buffers. `source` and `result` are one tensor if it is in place."""

    collective: Collective
    op: str | None
    root: int | None
    source: torch.Tensor
    result: torch.Tensor


@dataclass(frozen=True)
class PreparedCall:
    """One transfer, with its arguments prepared in advance."""

    run: Callable[[], object]
    start: Callable[[], Handle]
    # For a library with buffers of its own: copies the source in, and the result out. Never timed.
    load: Callable[[], None] = lambda: None
    fetch: Callable[[], None] = lambda: None

    @classmethod
    def awaiting(cls, start: Callable[[], Handle], **more: Callable[[], None]) -> PreparedCall:
        return cls(lambda: start().wait(), start, **more)


class Backend(Protocol):
    @property
    def enqueues(self) -> bool:
        """Whether a call only adds work to a stream, which the device then runs in order."""
        return False

    def versions(self) -> dict[str, str]:
        return {}

    def split(self, groups: Sequence[Sequence[int]]) -> Any:
        """Returns the handle of this rank's group. Every rank must call it with the same groups."""

    def barrier(self, handle: Any = None) -> None: ...

    def call(self, operation: Operation, group: ProcessGroup) -> PreparedCall: ...

    def exchange(self, group: ProcessGroup, sent: torch.Tensor, received: torch.Tensor) -> Handle:
        """Starts to send to the next rank and receive from the previous; skips empty tensors."""

    def finish(self) -> None:
        """By default nothing: destroying a process group can hang if a peer is gone."""
        return
