"""What the timing of collectives needs of a library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from commbench.core.collective import Collective


class Handle(Protocol):
    def wait(self) -> object: ...


@dataclass(frozen=True)
class Handles:
    handles: Sequence[Handle]

    def wait(self) -> None:
        for handle in self.handles:
            handle.wait()


@dataclass(frozen=True)
class ProcessGroup:
    """The ranks with which this one does a collective: all of them, or its group."""

    members: Sequence[int]
    # This rank's place among the members.
    rank: int
    # The library's own object for them.
    handle: Any

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def neighbors(self) -> tuple[int, int]:
        """The places before and after this one, in a ring."""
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
class Call:
    """One transfer, with all that can be done beforehand done."""

    run: Callable[[], object]
    start: Callable[[], Handle]
    # For a library with buffers of its own: copies the source in, and the result out. Never timed.
    load: Callable[[], None] = lambda: None
    fetch: Callable[[], None] = lambda: None

    @classmethod
    def awaiting(cls, start: Callable[[], Handle], **more: Callable[[], None]) -> Call:
        return cls(lambda: start().wait(), start, **more)


class Backend(Protocol):
    def versions(self) -> dict[str, str]: ...

    def split(self, groups: Sequence[Sequence[int]]) -> Any:
        """This rank's own of `groups`. Every rank must call it, and with the same groups."""

    def barrier(self, handle: Any = None) -> None: ...

    def call(self, operation: Operation, group: ProcessGroup) -> Call: ...

    def exchange(self, group: ProcessGroup, sent: torch.Tensor, received: torch.Tensor) -> Handle:
        """Starts to send to the next rank and receive from the one before, unless that is empty."""

    def finish(self) -> None: ...
