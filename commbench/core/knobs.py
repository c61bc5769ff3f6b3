"""A training step's settings other than the chunk size. Each is an axis that can be swept."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from commbench.core.chunks import check_case_count
from commbench.core.errors import UsageError, check_range, choose, flag_of
from commbench.core.units import split_list

if TYPE_CHECKING:
    from commbench.core.options import StepOptions

# How many tensors of a parameter's size each optimizer keeps.
OPTIMIZER_STATES = {"sgd": 0, "momentum": 1, "adam": 2, "adamw": 2}
POWER_SGD = "powersgd"
COMPRESSIONS = ("none", "fp16", "bf16", POWER_SGD)
_DDP_SWITCHES = ("bucket_view", "static_graph", "find_unused")
SWITCHES = (*_DDP_SWITCHES, "offload", "recompute", "sequence_parallel", "host_sum", "forward_only")
INTERLEAVED = "interleaved"
SCHEDULES = ("gpipe", "1f1b", INTERLEAVED)
SHARDINGS = ("table", "row")
RECOMPUTE_SPELLINGS = {"on": "full", "true": "full", "off": "none", "false": "none"}
# What a DDP step does where no flag says otherwise.
PLAIN: dict[str, Any] = {
    "accumulate": 1,
    "compress": "none",
    "optimizer": "sgd",
    **dict.fromkeys(_DDP_SWITCHES, False),
}


def knob_values(options: StepOptions, name: str) -> list[Any]:
    """Empty if the knob was not given."""
    if (given := getattr(options, name)) is None:
        return []
    flag, read = flag_of(name), _READERS.get(name, _switch if name in SWITCHES else _count)
    return list(dict.fromkeys(read(flag, item) for item in split_list(flag, given)))


def knob_settings(options: StepOptions, names: Iterable[str]) -> list[dict[str, Any]]:
    """Every combination of the values given. Knobs that were not given are left out."""
    axes = {name: values for name in names if (values := knob_values(options, name))}
    check_case_count(math.prod(map(len, axes.values())))
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def power_sgd_rank(compress: str | None) -> int | None:
    """The rank of PowerSGD's approximation; None for any other compression."""
    name, _, rank = (compress or "").partition(":")
    return int(rank or 1) if name == POWER_SGD else None


def awaits_each_bucket(compress: str | None, backend: str) -> bool:
    """PowerSGD starts transfers from callbacks; on Gloo, two buckets in flight deadlock."""
    return power_sgd_rank(compress) is not None and backend == "gloo"


def _count(flag: str, text: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", text):
        raise UsageError(f"{flag}: {text!r} is not a whole number above 0.")
    check_range(flag, int(text), 1, 10**4)
    return int(text)


def _compression(flag: str, text: str) -> str:
    name, colon, rank = text.partition(":")
    name = choose(flag, name, COMPRESSIONS, {"float16": "fp16", "bfloat16": "bf16", "off": "none"})
    if colon and name != POWER_SGD:
        raise UsageError(f"{flag}: only powersgd takes a rank, as in powersgd:4; not {text!r}.")
    count = _count(f"{flag}: the rank", rank) if colon else 1
    return name if count == 1 else f"{name}:{count}"


def _switch(flag: str, text: str) -> bool:
    spellings = {"true": "on", "yes": "on", "1": "on", "false": "off", "no": "off", "0": "off"}
    return choose(flag, text, ("off", "on"), spellings) == "on"


_READERS: dict[str, Callable[[str, str], Any]] = {
    "zero": lambda flag, text: int(choose(flag, text, ("2", "3"))),
    "recompute": partial(choose, names=("none", "full"), aliases=RECOMPUTE_SPELLINGS),
    "schedule": partial(choose, names=SCHEDULES),
    "sharding": partial(choose, names=SHARDINGS),
    "layers_per_group": lambda flag, text: math.inf if text == "all" else _count(flag, text),
    "compress": _compression,
    "optimizer": partial(choose, names=OPTIMIZER_STATES),
}
