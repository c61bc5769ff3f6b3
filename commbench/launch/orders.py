"""What a rank is told by whoever leads the run: one JSON line an order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, TypeAdapter

from commbench.core.errors import Failure
from commbench.core.plan import Inspection, Plan, World
from commbench.core.roster import Seat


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
    seat: Seat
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
class Ask:
    """Say how far you have come."""

    kind: Literal["ask"] = "ask"


@dataclass(frozen=True)
class Dismiss:
    """End the worker."""

    kind: Literal["dismiss"] = "dismiss"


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


Order = Start | Assign | Ask | Dismiss | Ping | End
# A setting from a newer release must not be passed over: the ranks would measure different things.
ORDER: TypeAdapter[Order] = TypeAdapter(
    Annotated[Order, Field(discriminator="kind")], config=ConfigDict(extra="forbid")
)
