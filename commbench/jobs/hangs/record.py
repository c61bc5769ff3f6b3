"""What a job's ranks were doing at one moment, from its log, its dumps or the ranks themselves."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from commbench.core.nccl_debug import DebugLine
from commbench.core.results import Result
from commbench.jobs.record import UNKNOWN, TracedGroup

SNAPSHOT, DEFAULT_GROUP = "snapshot", "0"
SEND, RECEIVE = "send", "receive"
Status = Literal[
    "running",
    # It is alive or out of sight, and does not answer.
    "silent",
    # Python ended normally, or with an exception.
    "exited",
    "crashed",
    # It was killed, or had a fatal signal.
    "died",
    # It got SIGTERM, as from a launcher that saw another rank fail.
    "terminated",
    # One of Gloo's threads aborted it, which it does if it receives more data than it expects.
    "aborted",
]


@dataclass(frozen=True)
class Frame:
    function: str
    file: str
    line: int
    is_users: bool = False


@dataclass(frozen=True)
class RecentCall:
    # The name of one of the snapshot's groups. None for a wait that only the stack shows.
    group: str | None
    operation: str = UNKNOWN
    # Its number among its group's collectives. A send or a receive has a peer instead.
    sequence: int | None = None
    peer: int | None = None
    is_pending: bool = True
    # Known only if NCCL's calls were timed.
    has_started: bool = False
    # Set only if all ranks must pass the same.
    elements: int | None = None
    dtype: str | None = None
    # Whether it departs from the rank's earlier pattern of calls, or from their sizes.
    is_unusual: bool = False
    site: Frame | None = None


@dataclass(frozen=True)
class RankState:
    rank: int
    status: Status = "running"
    # Its last calls, in order. They include the last of each group.
    calls: tuple[RecentCall, ...] = ()
    # False for a log, which shows only some of a rank's groups.
    has_all_groups: bool = True
    # The innermost frame first.
    stack: tuple[Frame, ...] = ()
    # The step that it is in, counted from 1, or 0 while it sets up.
    step: int | None = None
    # How many of the loops around the optimizer's step it is still in.
    loop_depth: int | None = None
    error: str | None = None
    # Orders the failures: a time, or a line's number.
    failed_at: float | None = None

    @cached_property
    def pending(self) -> Sequence[RecentCall]:
        return [call for call in self.calls if call.is_pending]

    @property
    def site(self) -> Frame | None:
        return site_in(self.stack)


def site_in(stack: Sequence[Frame]) -> Frame | None:
    """The innermost frame of the user's own code."""
    return next((frame for frame in stack if frame.is_users), next(iter(stack), None))


@dataclass(frozen=True, eq=False, kw_only=True)
class Snapshot(Result):
    """Its `world_size` is 0 if that is unknown, and `ranks` has only those that were seen."""

    evidence: Literal["live", "dumps", "log"]
    # How long `profile` had seen no progress.
    stalled_s: float | None = None
    states: tuple[RankState, ...] = field(default=(), repr=False)
    groups: tuple[TracedGroup, ...] = field(default=(), repr=False)
    lines: tuple[DebugLine, ...] = field(default=(), repr=False)
    # Slurm's line, if no rank had failed or timed out before it.
    ended_by: DebugLine | None = None

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys([*super().hosts, *(one.host for one in self.lines if one.host)]))

    @property
    def debug_lines(self) -> Sequence[DebugLine]:
        return self.lines

    @cached_property
    def state_of(self) -> dict[int, RankState]:
        return {state.rank: state for state in self.states}

    @cached_property
    def host_of(self) -> dict[int, str]:
        return {info.rank: info.host for info in self.ranks if info.host}
