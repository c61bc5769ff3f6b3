"""DDP's settings other than the bucket cap. Each is an axis that can be swept."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from commbench.spec.chunks import check_case_count
from commbench.spec.errors import UsageError, check_range, choose, flag_of
from commbench.spec.units import split_list

if TYPE_CHECKING:
    from commbench.spec.options import StepOptions

# How many tensors of a parameter's size each optimizer keeps.
OPTIMIZER_STATES = {"sgd": 0, "momentum": 1, "adam": 2, "adamw": 2}
POWER_SGD = "powersgd"
COMPRESSIONS = ("none", "fp16", "bf16", POWER_SGD)
SWITCHES = ("bucket_view", "static_graph", "find_unused")
# What a step does where no flag says otherwise.
PLAIN: dict[str, Any] = {
    "accumulate": 1,
    "compress": "none",
    "optimizer": "sgd",
    **dict.fromkeys(SWITCHES, False),
}


def knob_settings(options: StepOptions) -> list[dict[str, Any]]:
    """Every combination of the values given. Knobs that were not given are left out."""
    axes = {}
    for name in PLAIN:
        if (given := getattr(options, name)) is not None:
            flag, read = flag_of(name), _READERS.get(name, _switch)
            axes[name] = dict.fromkeys(read(flag, item) for item in split_list(flag, given))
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
    "accumulate": _count,
    "compress": _compression,
    "optimizer": partial(choose, names=OPTIMIZER_STATES),
}
