"""Formats sizes, times and shares."""

import math


def format_bytes(size_bytes: float) -> str:
    """1 MiB and 1.5 MiB are exact; a size shown to four digits, as 1.000 MiB, may be rounded."""
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        value = size_bytes / scale
        if value >= 0.9995:
            exact = (value * 4).is_integer() and len(f"{value:g}") <= 5
            return f"{value:g} {unit}" if exact else f"{significant(value, 4)} {unit}"
    return f"{size_bytes:g} B"


def format_seconds(time_s: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if abs(time_s) >= 0.9995 * scale:
            return f"{significant(time_s / scale)} {unit}"
    return f"{significant(time_s * 1e6)} us"


def percent(share: float) -> str:
    return f"{share:.1%}" if abs(share) < 0.0095 else f"{share:.0%}"


def significant(value: float, digits: int = 3) -> str:
    """`value` with that many significant digits, and no exponent."""
    if value == 0:
        return "0"
    magnitude = math.floor(math.log10(abs(float(f"{value:.{digits}g}"))))
    return f"{value:.{max(digits - 1 - magnitude, 0)}f}"


def bandwidth(gb_s: float) -> str:
    return significant(gb_s) if gb_s >= 0.001 else f"{gb_s:.1e}"
