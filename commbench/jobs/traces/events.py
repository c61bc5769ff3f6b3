"""Decodes a trace file into the few fields that the analysis uses."""

import re
import sys
from dataclasses import replace
from functools import lru_cache
from typing import Annotated, Any

import msgspec
from pydantic import ValidationError

from commbench.core.device import CUDA_DRIVER, GPU, cuda_version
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
HOST, KERNEL, LAUNCH, MEMORY = "host", "kernel", "launch", "memory"
# Annotations appear on the device too, as gpu_user_annotation. Capitals are of torch 1.x.
CATEGORIES = {
    **dict.fromkeys(("cpu_op", "user_annotation", "Operator"), HOST),
    **dict.fromkeys(("kernel", "Kernel"), KERNEL),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "Runtime"), LAUNCH),
    **dict.fromkeys(("gpu_memcpy", "gpu_memset", "Memcpy", "Memset"), MEMORY),
}
_ARGUMENT_NAMES = {
    "collective": "Collective name",
    "in_elements": "In msg nelems",
    "out_elements": "Out msg nelems",
    "group_size": "Group size",
    "group_name": "Process Group Name",
    "group_ranks": "Process Group Ranks",
    "group_description": "Process Group Description",
    "sent_splits": "In split size",
    "received_splits": "Out split size",
    "source": "Src Rank",
    "destination": "Dst Rank",
    "sequence": "Seq",
    "scalars": "Concrete Inputs",
    "dims": "Input Dims",
    "types": "Input type",
}


class Arguments(msgspec.Struct, gc=False, frozen=True, rename=_ARGUMENT_NAMES):
    # Added by tools that merge several ranks into one file.
    rank: int | None = None
    # Shared by a kernel and its launch.
    correlation: int | None = None
    device: int | str | None = None
    collective: str | None = None
    in_elements: int | None = None
    out_elements: int | None = None
    dtype: Any = None
    group_size: int | None = None
    group_name: str | int | None = None
    group_ranks: str | list[int] | None = None
    group_description: str | None = None
    sent_splits: str | list[int] = ""
    received_splits: str | list[int] = ""
    source: int | None = None
    destination: int | None = None
    sequence: int | None = None
    # Few events' shapes are needed, so these are decoded on demand.
    scalars: msgspec.Raw = msgspec.Raw(b"[]")
    dims: msgspec.Raw = msgspec.Raw(b"[]")
    types: msgspec.Raw = msgspec.Raw(b"[]")


class Event(msgspec.Struct, gc=False):
    """Times are in microseconds. `cat` becomes one of our categories, or empty."""

    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float = 0.0
    dur: float = 0.0
    args: Arguments = Arguments()
    # Copied from the arguments.
    correlation: int | None = None

    def __post_init__(self) -> None:
        """A trace has millions of events, so each keeps only what is needed, and shares that."""
        if self.ph != "X" or self.cat not in CATEGORIES:
            self.cat = self.name = ""
            self.pid, self.tid, self.ts, self.dur, self.args = None, None, 0.0, 0.0, _NO_ARGUMENTS
            return
        args = self.args
        self.cat, self.name = CATEGORIES[self.cat], sys.intern(self.name)
        self.pid, self.tid, rank_and_device = _shared(self.pid, self.tid, args.rank, args.device)
        self.correlation = args.correlation
        if args.collective is None and not (self.cat == HOST and _needs_arguments(self.name)):
            self.args = rank_and_device


_NO_ARGUMENTS = Arguments()
_Id = int | str | None


@lru_cache(maxsize=2**14)
def _needs_arguments(name: str) -> bool:
    """Those of communication operators, and the gradients' shapes."""
    return ":" in name and not name.startswith(("aten::", "autograd::engine::"))


@lru_cache(maxsize=4096)
def _shared(pid: _Id, tid: _Id, rank: int | None, device: _Id) -> tuple[_Id, _Id, Arguments]:
    return pid, tid, Arguments(rank=rank, device=device)


class GroupConfig(msgspec.Struct):
    pg_name: str | int = ""
    pg_desc: str | None = None
    pg_size: int | None = None
    # On-demand traces have the list as text.
    ranks: list[Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANKS)]] | str | None = None

    @property
    def members(self) -> tuple[int, ...]:
        if isinstance(self.ranks, str):
            return listed_ranks(self.ranks, self.pg_size)
        return tuple(self.ranks or ())


def listed_ranks(text: str, size: int | None) -> tuple[int, ...]:
    """The profiler shortens a long list to [0, 8, 16, ..., 1016]. Empty if that is ambiguous."""
    ranks = list(map(int, re.findall("[0-9]{1,6}", text)))
    if "..." in text and len(ranks) > 2 and ranks[1] > ranks[0]:
        *first, last = ranks
        ranks = list(range(first[0], last + 1, first[1] - first[0]))
        ranks = ranks if ranks[: len(first)] == first else []
    return tuple(ranks) if size in (None, len(ranks)) else ()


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
            for name, ranks in [(str(one.pg_name), one.members)]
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
    # The steps before the first traced one, and the times of those that ran without the profiler.
    skip: Annotated[int, msgspec.Meta(ge=0, le=10**9)] | None = None
    untraced_s: tuple[Annotated[float, msgspec.Meta(ge=0, le=1e9)], ...] = ()
    # Whether threads that the profiler does not follow made calls.
    has_other_callers: bool = False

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
    cuda_runtime: int = msgspec.field(default=0, name="cuda_runtime_version")
    cuda_driver: int = msgspec.field(default=0, name="cuda_driver_version")
    commbench: Recording | None = None

    @property
    def versions(self) -> dict[str, str]:
        codes = {GPU: self.cuda_runtime, CUDA_DRIVER: self.cuda_driver}
        found = {name: cuda_version(code) for name, code in codes.items() if code > 0}
        nccl = self.distributed_info.nccl_version
        return found | ({"nccl": nccl} if nccl else {})


def looks_like_trace(start: bytes) -> bool:
    return _START.match(decode(start)) is not None


def decode_trace(text: bytes | bytearray) -> TraceFile:
    try:
        found = msgspec.json.decode(text, type=TraceFile | list[Event], strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"the trace is damaged ({error})") from None
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise InputError(f"the trace is cut short or damaged ({error})") from None
    return found if isinstance(found, TraceFile) else TraceFile(found)
