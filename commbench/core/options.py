"""What a user may ask for. Field names are the flags' names."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from commbench.core.errors import UsageError, choose, flag_of
from commbench.core.variables import recordable

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_Sweep = str | int | list[str | int] | None
_Switch = bool | str | list[bool | str] | None


@dataclass(frozen=True)
class RunOptions:
    chunks: _Sweep = None
    link: _Sweep = None
    ranks: int | None = None
    backend: str | None = None
    device: str | None = None
    pin: bool | None = None
    threads: int = 1
    iters: int | None = None
    warmup: int | None = None
    launches: int = 1
    timeout: float = 120.0
    label: str | None = None
    expect: str | None = None


@dataclass(frozen=True)
class CollectiveOptions(RunOptions):
    sizes: _Sweep = None
    algo: _Sweep = None
    groups: _Sweep = None
    dtype: str = "float32"
    op: str | None = None
    root: int | None = None
    mode: str = "isolated"
    overlap: bool = False
    compute: str | None = None
    between: str | None = None


@dataclass(frozen=True)
class StepOptions(RunOptions):
    model: str = "60m"
    batch: int | None = None
    global_batch: int | None = None
    seq: int | None = None
    precision: str = "float32"
    optimizer: _Sweep = None


@dataclass(frozen=True)
class DdpOptions(StepOptions):
    accumulate: _Sweep = None
    compress: _Sweep = None
    bucket_view: _Switch = None
    static_graph: _Switch = None
    find_unused: _Switch = None


@dataclass(frozen=True)
class FsdpOptions(StepOptions):
    layers_per_group: _Sweep = None
    zero: _Sweep = None
    shard_size: _Sweep = None
    offload: _Switch = None
    recompute: _Switch = None


@dataclass(frozen=True)
class Options3d(StepOptions):
    tp: int | None = None
    pp: int | None = None
    schedule: _Sweep = None
    interleave: int | None = None
    microbatches: _Sweep = None
    sequence_parallel: _Switch = None
    recompute: _Switch = None


@dataclass(frozen=True)
class ServerOptions(StepOptions):
    servers: _Sweep = None
    host_sum: _Switch = None


@dataclass(frozen=True)
class EmbeddingOptions(StepOptions):
    sharding: _Sweep = None
    tables: int | None = None
    rows: int = 20_000
    dim: int = 64
    lookups: int = 2
    forward_only: _Switch = None


def takes_a_list(kind: type[RunOptions]) -> list[str]:
    return [field.name for field in fields(kind) if field.type in ("_Sweep", "_Switch")]


Options = TypeVar("Options", bound="DataclassInstance")


def read_options(kind: type[Options], given: Mapping[str, Any]) -> Options:
    names = [field.name for field in fields(kind)]
    values = {choose("option", name, names): value for name, value in given.items()}
    try:
        return TypeAdapter(kind).validate_python(
            {name: value for name, value in values.items() if value is not None}
        )
    except ValidationError as error:
        first = error.errors()[0]
        flag = flag_of(str(first["loc"][0]))
        raise UsageError(f"{flag}: {first['msg'].lower()}, not {first['input']!r}.") from None


def command_line(benchmark: str, options: RunOptions, env: Mapping[str, str]) -> str:
    """The command that repeats a run, however the run was started."""
    words = ["commbench", benchmark]
    for field in fields(options):
        value = getattr(options, field.name)
        if value == field.default:
            continue
        if isinstance(value, bool) and field.type != "_Switch":
            words.append(flag_of(field.name if value else f"no_{field.name}"))
        else:
            text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            words += [flag_of(field.name), text]
    settings = (f"{name}={shlex.quote(value)} " for name, value in recordable(env).items())
    return "".join(settings) + shlex.join(words)
