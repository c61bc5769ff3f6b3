"""What one dump or one log says about a job, before it is joined with the job's other files."""

from dataclasses import dataclass, field
from datetime import datetime
from pathlib import PurePath
from typing import NamedTuple

from commbench.core.nccl_debug import DebugLine
from commbench.core.results import SourceFile
from commbench.importers.importer import Content
from commbench.jobs.hangs.flight_recorder import Recorded
from commbench.jobs.hangs.record import RankState


class LoggedProcess(NamedTuple):
    # Without its domain, as NCCL prints it.
    host: str
    pid: str


class Timeout(NamedTuple):
    """What PyTorch's watchdog says of one rank's calls in one process group."""

    rank: int
    # The rank's place in the group.
    place: int
    # Its name if that is the same on all ranks, its number on this rank, or None.
    group: str | None = None
    is_shared_name: bool = False
    description: str | None = None
    # Of the call that timed out. None if another rank's did.
    sequence: int | None = None
    operation: str = ""
    elements: int | None = None
    enqueued: int | None = None
    completed: int | None = None


@dataclass(eq=False)
class JobFile:
    path: PurePath
    file: SourceFile
    # Itself, and what it was before it grew.
    versions: frozenset[SourceFile]
    written_at: datetime

    @staticmethod
    def fields_of(content: Content) -> tuple[PurePath, SourceFile, frozenset[SourceFile], datetime]:
        return content.path, content.file, content.starts | {content.file}, content.written_at


@dataclass(eq=False)
class Dump(JobFile):
    rank: int
    recorded: Recorded


@dataclass(eq=False)
class JobLog(JobFile):
    lines: list[DebugLine] = field(default_factory=list)
    processes: set[LoggedProcess] = field(default_factory=set)
    # Of NCCL's communicators: their ids, and each one's size with a process and its rank in it.
    communicators: set[str] = field(default_factory=set)
    places: set[tuple[int, int, LoggedProcess]] = field(default_factory=set)
    # The ranks that printed anything, with their hosts where a launcher names them.
    ranks: dict[int, str] = field(default_factory=dict)
    timeouts: list[Timeout] = field(default_factory=list)
    # The ranks with a timeout, even if the log does not say in which call.
    timed_out: set[int] = field(default_factory=set)
    ended_by: DebugLine | None = None
    failures: dict[int, RankState] = field(default_factory=dict)
    # The first timeout, in seconds since the start of its year, and its length.
    timed_out_at: float | None = None
    timeout_s: float = 0.0
