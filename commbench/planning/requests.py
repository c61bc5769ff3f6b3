"""One run as the user asked for it, before it meets a machine."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from commbench.core.backends import RING_COLLECTIVES
from commbench.core.collectives import BARRIER, COLLECTIVES, PAIRS, PEER_SPELLINGS
from commbench.core.errors import UsageError, choose, flag_of
from commbench.core.options import (
    CollectiveOptions,
    DdpOptions,
    EmbeddingOptions,
    FsdpOptions,
    Options3d,
    ServerOptions,
    StepOptions,
    command_line,
    read_options,
    takes_a_list,
)
from commbench.core.plan import (
    DDP_STEP,
    EMBEDDING_STEP,
    FSDP_STEP,
    PS_STEP,
    STEP_3D,
    STEP_BENCHMARKS,
    TUNE,
)
from commbench.core.units import parse_rank_counts

_NO_BANDWIDTH = {"expect": "reports no bandwidth"}
# Each step's options, and those among them that it does not take, with the reason.
_STEPS: dict[str, tuple[type[StepOptions], dict[str, str]]] = {
    DDP_STEP: (DdpOptions, {}),
    TUNE: (DdpOptions, _NO_BANDWIDTH | {"launches": "picks other caps each time"}),
    FSDP_STEP: (FsdpOptions, _NO_BANDWIDTH | {"chunks": "sweeps --layers-per-group"}),
    STEP_3D: (Options3d, _NO_BANDWIDTH | {"chunks": "sweeps --schedule"}),
    PS_STEP: (ServerOptions, _NO_BANDWIDTH),
    EMBEDDING_STEP: (
        EmbeddingOptions,
        _NO_BANDWIDTH
        | {"chunks": "sweeps --sharding", "optimizer": "trains with plain SGD"}
        | dict.fromkeys(("model", "seq"), "has its own recommender"),
    ),
}


@dataclass(frozen=True)
class Request:
    benchmark: str
    # Plain values of the right types, so that ranks can send them to each other.
    options: dict[str, Any]
    # Variables to set in the ranks.
    env: dict[str, str] = field(default_factory=dict)
    # Where in a suite file it stands.
    origin: str | None = None

    @property
    def command(self) -> str:
        return command_line(self.benchmark, typed_options(self.benchmark, self.options), self.env)


@contextmanager
def blaming(origin: str | None) -> Iterator[None]:
    """Makes an error say where in a suite its cause stands, and name the key and not the flag."""
    try:
        yield
    except UsageError as error:
        if origin is None:
            raise
        message = re.sub(r"^--([a-z-]+)", lambda flag: flag[1].replace("-", "_"), str(error))
        raise UsageError(f"{origin}: {message}", error.details) from None


def benchmark_name(given: str, subject: str = "benchmark") -> str:
    return choose(subject, given, [*COLLECTIVES, *STEP_BENCHMARKS], PEER_SPELLINGS)


def option_names(benchmark: str) -> list[str]:
    """Of the options that apply to it."""
    out_of_place = _out_of_place(benchmark)
    return [one.name for one in fields(_kind(benchmark)) if one.name not in out_of_place]


def swept_options(benchmark: str) -> list[str]:
    """Those of which one run takes a list."""
    return ["chunks", "link"] if benchmark == TUNE else takes_a_list(_kind(benchmark))


def _kind(benchmark: str) -> type[StepOptions | CollectiveOptions]:
    return _STEPS[benchmark][0] if benchmark in _STEPS else CollectiveOptions


def _out_of_place(benchmark: str) -> dict[str, str]:
    """Options that similar benchmarks take, each with the reason why this one does not."""
    if benchmark in _STEPS:
        return _STEPS[benchmark][1]
    reasons = {}
    if benchmark == BARRIER:
        of_data = ("sizes", "chunks", "dtype", "overlap", "compute", "link", "expect")
        reasons = dict.fromkeys(of_data, "sends no data")
    if benchmark == PAIRS:
        fixed = ("chunks", "dtype", "groups", "mode", "overlap", "compute")
        reasons = dict.fromkeys(fixed, "times whole messages between two ranks")
    else:
        reasons["between"] = "has no pairs"
    if benchmark not in RING_COLLECTIVES:
        reasons["algo"] = "has only the library's own"
    if not COLLECTIVES[benchmark].reduces:
        reasons["op"] = "reduces nothing"
    if not COLLECTIVES[benchmark].rooted:
        reasons["root"] = "has no root"
    return reasons


def typed_options(benchmark: str, given: Mapping[str, Any]) -> StepOptions | CollectiveOptions:
    options: StepOptions | CollectiveOptions = read_options(_kind(benchmark), given)
    for name, reason in _out_of_place(benchmark).items():
        if getattr(options, name) != getattr(type(options), name):
            raise UsageError(f"{flag_of(name)} does not apply to {benchmark}, which {reason}.")
    return options


def make_requests(benchmark: str, given: Mapping[str, Any]) -> list[Request]:
    """One for each number of ranks."""
    benchmark = benchmark_name(benchmark)
    ranks = given.get("ranks")
    counts: list[int] | list[None] = [None] if ranks is None else parse_rank_counts(ranks)
    return [
        Request(benchmark, asdict(typed_options(benchmark, {**given, "ranks": count})))
        for count in counts
    ]
