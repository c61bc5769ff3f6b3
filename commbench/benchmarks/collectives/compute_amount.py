"""Parses `--compute`: the amount of work that `--overlap` runs alongside the transfers."""

from __future__ import annotations

import re

from commbench.core.errors import UsageError
from commbench.core.units import NUMBER

_COMPUTE = re.compile(NUMBER + r"\s*(x|us|ms|s|[mgt]flop)")
_COMPUTE_UNITS = {
    "x": ("ratio", 1.0),
    "us": ("seconds", 1e-6),
    "ms": ("seconds", 1e-3),
    "s": ("seconds", 1.0),
    "mflop": ("flop", 1e6),
    "gflop": ("flop", 1e9),
    "tflop": ("flop", 1e12),
}


def parse_compute(text: str) -> tuple[str, float]:
    """An amount of work as ("ratio" | "seconds" | "flop", amount)."""
    match = _COMPUTE.fullmatch(text)
    if not match or float(match[1]) == 0:
        raise UsageError(
            f"--compute: {text!r} is not an amount of work. Write a time (50ms), a multiple of "
            "the transfer's time (2x) or an operation count (4gflop), above zero."
        )
    kind, scale = _COMPUTE_UNITS[match[2]]
    return kind, float(match[1]) * scale
