"""The messages between the leader and the ranks: one line of JSON each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, TypeAdapter

from commbench.core.case import Case
from commbench.core.errors import Failure, FailureKind
from commbench.core.models import ModelProfile
from commbench.core.plan import Inspection, Plan, World
from commbench.core.results import CaseResult, RankInfo
from commbench.core.topology import Member, Placement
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
    # The share of the whole run that is done.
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
    """The worker has come to another module. From a shared file system, torch takes minutes."""

    kind: Literal["importing"] = "importing"


@dataclass(frozen=True)
class Done:
    """The worker is ready for another task."""

    kind: Literal["done"] = "done"


@dataclass(frozen=True)
class RankStatus:
    """The answer to Ask. Of ranks that wait for each other, the lowest position holds them up."""

    position: tuple[int, int] = (0, 0)
    stopped: bool = False
    kind: Literal["status"] = "status"


@dataclass(frozen=True)
class Crashed:
    message: str
    traceback: str
    cause: CrashCause = "exception"
    kind: Literal["crashed"] = "crashed"


@dataclass(frozen=True)
class Exited:
    # Absent for a worker that is no child of ours.
    code: int | None
    output: str
    kind: Literal["exited"] = "exited"


@dataclass(frozen=True)
class Signaled:
    name: str
    kind: Literal["signaled"] = "signaled"


@dataclass(frozen=True)
class Lost:
    """Contact with `rank` is gone. `how` continues a sentence about it."""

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
        return cls(
            rank,
            "stopped responding",
            "it is suspended, or its host or link is down",
            "unreachable",
        )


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


@dataclass(frozen=True)
class StoreAddress:
    host: str
    port: int
    # On rank 0, the socket that is listening there already.
    listening_fd: int | None = None


@dataclass(frozen=True)
class Start:
    """Start a worker. It stays for as many tasks as can share these settings."""

    world: World
    rank: int
    placement: Placement
    env: dict[str, str]
    timeout_s: float
    # Where torch's ranks meet. Local ones use a file in a folder, which needs no port.
    store: StoreAddress | str
    kind: Literal["start"] = "start"


@dataclass(frozen=True)
class Assign:
    task: Plan | Inspection
    kind: Literal["assign"] = "assign"


@dataclass(frozen=True)
class GetStatus:
    """Say how far you have come."""

    kind: Literal["get-status"] = "get-status"


@dataclass(frozen=True)
class Stop:
    """End the worker."""

    kind: Literal["stop"] = "stop"


@dataclass(frozen=True)
class Ping:
    """Answer, and expect another of these within the timeout."""

    timeout_s: float
    kind: Literal["ping"] = "ping"


@dataclass(frozen=True)
class End:
    outcome: Literal["complete", "refused", "failed", "interrupted"]
    reason: str = ""
    # Whether rank 0 prints the reason itself.
    shown: bool = True
    failure: Failure | None = None
    kind: Literal["end"] = "end"


Command = Start | Assign | GetStatus | Stop | Ping | End
# A setting from a newer release must not be passed over: the ranks would measure different things.
COMMAND: TypeAdapter[Command] = TypeAdapter(
    Annotated[Command, Field(discriminator="kind")], config=ConfigDict(extra="forbid")
)
