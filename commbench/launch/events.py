"""The events that ranks send to whoever leads the run: one line of JSON each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from commbench.core.case import Case
from commbench.core.errors import FailureKind
from commbench.core.models import ModelProfile
from commbench.core.results import CaseResult, RankInfo
from commbench.host.topology import Member
from commbench.planning.requests import Request

JOINING = "joining"
# lost-peer: the rank only saw a connection break, as every rank does when another dies.
CrashCause = Literal["exception", "exit", "out-of-memory", "lost-peer"]


@dataclass(frozen=True)
class Joined:
    ranks: tuple[RankInfo, ...]
    kind: Literal["joined"] = "joined"


@dataclass(frozen=True)
class Started:
    group: int
    cases: tuple[Case, ...]
    kind: Literal["started"] = "started"


@dataclass(frozen=True)
class Progress:
    phase: str
    # The fraction of the whole run that is done.
    done: float
    kind: Literal["progress"] = "progress"


@dataclass(frozen=True)
class Finished:
    results: tuple[CaseResult, ...]
    kind: Literal["finished"] = "finished"


@dataclass(frozen=True)
class Inspected:
    model: ModelProfile
    kind: Literal["inspected"] = "inspected"


@dataclass(frozen=True)
class Importing:
    """The worker is still importing modules. From a shared file system, torch takes minutes."""

    kind: Literal["importing"] = "importing"


@dataclass(frozen=True)
class Done:
    """The worker is ready for another task."""

    kind: Literal["done"] = "done"


@dataclass(frozen=True)
class RankStatus:
    """The reply to GetStatus. In a hang, the rank with the lowest position blocks the others."""

    position: tuple[int, int] = (0, 0)
    stopped: bool = False
    nccl_log: str = ""
    kind: Literal["status"] = "status"


@dataclass(frozen=True)
class Crashed:
    message: str
    traceback: str
    cause: CrashCause = "exception"
    kind: Literal["crashed"] = "crashed"


@dataclass(frozen=True)
class Exited:
    # None if the worker is not our child process.
    code: int | None
    output: str
    kind: Literal["exited"] = "exited"


@dataclass(frozen=True)
class Signaled:
    name: str
    kind: Literal["signaled"] = "signaled"


@dataclass(frozen=True)
class Lost:
    """Contact with `rank` was lost. `how` is a verb phrase, such as "died"."""

    rank: int
    how: str
    why: str
    failure: FailureKind = "other"
    kind: Literal["lost"] = "lost"

    @classmethod
    def dead(cls, rank: int) -> Lost:
        return cls(rank, "died", "its process ended unexpectedly", "died")

    @classmethod
    def silent(cls, rank: int) -> Lost:
        why = "it is suspended, or its host or link is down"
        return cls(rank, "stopped responding", why, "unreachable")


@dataclass(frozen=True)
class Hello:
    """A launcher's rank joins rank 0."""

    job: str
    rank: int
    size: int
    member: Member
    requests: tuple[Request, ...]
    kind: Literal["hello"] = "hello"


@dataclass(frozen=True)
class Pong:
    kind: Literal["pong"] = "pong"


# Any of these ends a run.
Fault = Crashed | Exited | Signaled | Lost
Report = Joined | Started | Progress | Finished | Inspected
Event = Report | Importing | Done | RankStatus | Fault | Hello | Pong
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="kind")])
