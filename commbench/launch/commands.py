"""The commands that a rank gets from whoever leads the run: one line of JSON each.

A worker reads these before it sets its CPU affinity, so this must not import NumPy.
"""

import json
from dataclasses import astuple, dataclass
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, TypeAdapter

from commbench.core.errors import Failure
from commbench.core.plan import Inspection, Plan
from commbench.core.world import World
from commbench.host.topology import Placement

FORK_FLAG = "--fork"


@dataclass(frozen=True)
class Fork:
    """The argument of FORK_FLAG: import these benchmarks, then fork a worker for each socket."""

    benchmarks: tuple[str, ...]
    has_private_network: bool
    # Receives the workers' process ids.
    pid_fd: int
    socket_fds: tuple[int, ...]
    # Empty if the workers' output is shown.
    output_fds: tuple[int, ...]

    def as_argument(self) -> str:
        return json.dumps(astuple(self))


@dataclass(frozen=True)
class StoreAddress:
    host: str
    port: int
    # On rank 0, the socket that is listening there already.
    listening_fd: int | None = None


@dataclass(frozen=True)
class Start:
    """Starts a worker, which is reused for all tasks that have the same settings."""

    world: World
    rank: int
    placement: Placement
    env: dict[str, str]
    timeout_s: float
    # The store for torch's rendezvous. Local ranks use a file in this folder, and so no port.
    store: StoreAddress | str
    kind: Literal["start"] = "start"


@dataclass(frozen=True)
class Assign:
    task: Plan | Inspection
    kind: Literal["assign"] = "assign"


@dataclass(frozen=True)
class GetStatus:
    """Asks for a RankStatus."""

    kind: Literal["get-status"] = "get-status"


@dataclass(frozen=True)
class Stop:
    """Stops the worker."""

    kind: Literal["stop"] = "stop"


@dataclass(frozen=True)
class Ping:
    """Asks for a Pong. The next Ping follows within the timeout."""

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
# Ignoring a setting from a newer release would have the ranks measure different things.
COMMAND: TypeAdapter[Command] = TypeAdapter(
    Annotated[Command, Field(discriminator="kind")], config=ConfigDict(extra="forbid")
)
