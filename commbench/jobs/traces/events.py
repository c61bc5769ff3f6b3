"""Decodes a trace file into the few fields that the analysis uses."""

import re
from dataclasses import replace
from typing import Annotated, Any

import msgspec
from pydantic import ValidationError

from commbench.core.errors import InputError
from commbench.core.files import decode
from commbench.core.results import RankInfo
from commbench.core.settings import validator
from commbench.core.units import link_bit_s
from commbench.core.variables import recordable
from commbench.core.world import MAX_RANKS
from commbench.jobs.record import TracedGroup

_START = re.compile(
    r'\s*(?:\{\s*"(?:schemaVersion|distributedInfo|deviceProperties|.*?traceEvents)"\s*:|\[\s*\{.*?"ph"\s*:)',
    re.DOTALL,
)
_ARGUMENT_NAMES = {
    "collective": "Collective name",
    "in_elements": "In msg nelems",
    "out_elements": "Out msg nelems",
    "group_size": "Group size",
    "group_name": "Process Group Name",
    "group_ranks": "Process Group Ranks",
    "group_description": "Process Group Description",
    "dims": "Input Dims",
    "types": "Input type",
}


class Arguments(msgspec.Struct, gc=False, frozen=True, rename=_ARGUMENT_NAMES):
    # Added by tools that merge several ranks into one file.
    rank: int | None = None
    # Shared by a kernel and its launch.
    correlation: int | None = None
    device: Any = None
    collective: str | None = None
    in_elements: int | None = None
    out_elements: int | None = None
    dtype: Any = None
    group_size: int | None = None
    group_name: str | int | None = None
    group_ranks: str | list[int] | None = None
    group_description: str | None = None
    # Few events' shapes are needed, so these are decoded on demand.
    dims: msgspec.Raw = msgspec.Raw(b"[]")
    types: msgspec.Raw = msgspec.Raw(b"[]")


class Event(msgspec.Struct, gc=False):
    """Times are in microseconds."""

    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float = 0.0
    dur: float = 0.0
    args: Arguments = Arguments()


class GroupConfig(msgspec.Struct):
    pg_name: str | int = ""
    pg_desc: str | None = None
    ranks: list[Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANKS)]] | None = None


class Distributed(msgspec.Struct):
    backend: str | None = None
    rank: int | None = None
    world_size: int | None = None
    pg_config: list[GroupConfig] | dict[str, Any] | None = None
    nccl_version: str | None = None

    @property
    def groups(self) -> dict[str, TracedGroup]:
        """By name. An empty list of ranks in a trace means all of them."""
        listed = self.pg_config if isinstance(self.pg_config, list) else []
        return {
            name: TracedGroup(name, len(ranks) or None, ranks, one.pg_desc)
            for one in listed
            for name, ranks in [(str(one.pg_name), tuple(one.ranks or ()))]
        }


class DeviceProperties(msgspec.Struct):
    id: int | None = None
    name: str = ""


class Recording(msgspec.Struct):
    """What a rank adds to its trace under `commbench profile`."""

    job: str
    command: str
    link: str
    pin: bool
    threads: Annotated[int, msgspec.Meta(ge=1, le=10**6)]
    # The fields of `RankInfo`.
    rank: dict[str, Any]
    # A step's time before the profiler started.
    unprofiled_s: Annotated[float, msgspec.Meta(ge=0, le=1e9)] | None = None

    def __post_init__(self) -> None:
        """msgspec reports a ValueError as damage."""
        link_bit_s(self.link)
        try:
            _ = self.rank_info
        except ValidationError:
            raise ValueError("the description of its rank is not valid") from None

    @property
    def rank_info(self) -> RankInfo:
        """Earlier releases wrote the variables' values unchecked."""
        info: RankInfo = validator(RankInfo)(self.rank)
        return replace(info, environment=recordable(info.environment))


class TraceFile(msgspec.Struct, rename="camel"):
    trace_events: list[Event]
    distributed_info: Distributed = msgspec.field(default_factory=Distributed)
    device_properties: list[DeviceProperties] = []
    base_time_nanoseconds: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] = 0
    host_name: str = msgspec.field(default="", name="host_name")
    commbench: Recording | None = None


def looks_like_trace(start: bytes) -> bool:
    return _START.match(decode(start)) is not None


def decode_trace(text: str) -> TraceFile:
    try:
        found = msgspec.json.decode(text, type=TraceFile | list[Event], strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"the trace is damaged ({error})") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"the trace is cut short or damaged ({error})") from None
    return found if isinstance(found, TraceFile) else TraceFile(found)
