"""Reads and writes sizes, link rates and times."""

import math
import re
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import islice

from commbench.core.errors import UsageError

KIB, MIB, GIB = 2**10, 2**20, 2**30
MAX_SIZE_BYTES = 2**50
MAX_CASES = 1000
NATIVE = "native"

Listed = str | int | Iterable[str | int]

NUMBER = r"([0-9]{1,20}(?:\.[0-9]{1,20})?|\.[0-9]{1,20})"
_SIZE = re.compile(NUMBER + r"\s*(?:([kmgt])(?:i?b)?|b)?")
_RATE = re.compile(NUMBER + r"\s*([kmgt])(?:bit(?:/s)?|bps)")
_BYTE_RATE = re.compile(NUMBER + r"\s*([KMGT])B/s")


def split_list(flag: str, listed: Listed) -> list[str]:
    """The items of a comma-separated string or of a Python list, in lower case."""
    parts = listed if isinstance(listed, Iterable) and not isinstance(listed, str) else [listed]
    items = [item.strip().lower() for part in parts for item in str(part).split(",")]
    if not items or not all(items):
        raise UsageError(f"{flag}: {listed!r} is empty or has an empty item.")
    return items


def parse_size(flag: str, text: str) -> int:
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        raise UsageError(
            f"{flag}: {text!r} is not a size. Write sizes like 4096, 64K, 1.5M or 1G, "
            "and ranges like 1M..256M, 1M..256M:x4 or 1M..8M:+1M."
        )
    size = Fraction(match[1]) * KIB ** " kmgt".index(match[2] or " ")
    if size.denominator != 1 and (not match[2] or size < 1):
        raise UsageError(f"{flag}: {text!r} is not a whole number of bytes.")
    if size > MAX_SIZE_BYTES:
        raise UsageError(f"{flag}: {text!r} is above the limit of 1024 TiB.")
    return int(size)


def expand_sizes(flag: str, item: str) -> list[int]:
    """The sizes of one list item: a size, or a range with its ends included."""
    if ".." not in item:
        return [parse_size(flag, item)]
    bounds, colon, step = item.partition(":")
    first_text, _, last_text = bounds.partition("..")
    if not first_text or not last_text:
        raise UsageError(f"{flag}: the range {item!r} needs both ends, as in 1M..256M.")
    first, last = parse_size(flag, first_text), parse_size(flag, last_text)
    if first > last:
        raise UsageError(f"{flag}: the range {item!r} is backward; put the smaller size first.")
    steps = _steps(flag, item, first, last, step.strip() if colon else "x2")
    sizes = list(islice(steps, MAX_CASES + 1))
    if len(sizes) > MAX_CASES:
        raise UsageError(
            f"{flag}: the range {item!r} has too many sizes; the limit is {MAX_CASES} cases per "
            "run. Use a larger step."
        )
    return sizes


def _steps(flag: str, item: str, first: int, last: int, step: str) -> Iterator[int]:
    if step.startswith("+") and (stride := parse_size(flag, step[1:])):
        yield from range(first, last + 1, stride)
    elif re.fullmatch("x" + NUMBER, step) and (factor := Fraction(step[1:])) > 1:
        if first == 0:
            raise UsageError(f"{flag}: the range {item!r} multiplies, so it cannot start at 0.")
        size = Fraction(first)
        while size <= last:
            yield int(size)
            size *= factor
    else:
        raise UsageError(
            f"{flag}: the step of {item!r} must be a factor above 1 (:x4) "
            "or a size above 0 to add (:+1M)."
        )


def parse_sizes(flag: str, listed: Listed) -> list[int]:
    return sorted({size for item in split_list(flag, listed) for size in expand_sizes(flag, item)})


def parse_rank_counts(flag: str, listed: Listed) -> list[int]:
    items = split_list(flag, listed)
    for item in items:
        if not re.fullmatch(r"[0-9]{1,9}(\.\.[0-9]{1,9}(:[x+][0-9]{1,9})?)?", item):
            raise UsageError(
                f"{flag}: {item!r} is not a count. Write 4, a list such as 2,4,8, "
                "or 2..8, which doubles."
            )
    return parse_sizes(flag, items)


def link_bit_s(link: str) -> int | None:
    """The rate of an emulated link; None for the native one."""
    if link == NATIVE:
        return None
    if (rate := _rate(_RATE, link)) is None:
        raise UsageError(
            f"--link: {link!r} is not a link. Write native, or a rate in bits per second "
            "such as 500mbit or 2.5gbit."
        )
    if not 10**6 <= rate <= 10**12:
        raise UsageError(f"--link: {link!r} is outside the range of 1mbit to 1000gbit.")
    return rate


def _rate(pattern: re.Pattern[str], text: str) -> int | None:
    match = pattern.fullmatch(text)
    return int(Fraction(match[1]) * 1000 ** " kmgt".index(match[2].lower())) if match else None


def parse_rate(flag: str, text: str) -> int:
    """In bits per second. Only a capital B means bytes, and a Gb/s is a gbit."""
    text = text.strip()
    rate = 8 * (_rate(_BYTE_RATE, text) or 0)
    if not re.search("B(ps|/s)", text):
        rate = _rate(_RATE, text.lower().replace("b/s", "bit")) or 0
    if not 10**3 <= rate <= 10**15:
        raise UsageError(
            f"{flag}: {text!r} is not a rate. Write bits per second as in 200gbit, or bytes per "
            "second as in 25GB/s."
        )
    return rate


def parse_threshold(flag: str, given: str | float) -> float:
    """As a fraction. 5%, 5 and 0.05 are the same."""
    match = re.fullmatch(NUMBER + r"\s*(%?)", str(given).strip())
    if not match:
        raise UsageError(f"{flag}: {given!r} is not a percentage. Write it as in 5%.")
    value = float(match[1])
    return value / 100 if match[2] or value >= 1 else value


def parse_duration(flag: str, given: str | float) -> float:
    """In seconds, which is also the unit of a bare number."""
    match = re.fullmatch(NUMBER + r"\s*(?:([smh])|(s)ec|(m)in)?", str(given).strip().lower())
    unit = next(filter(None, match.groups()[1:]), "s") if match else ""
    if not match or not 1 <= (seconds := float(match[1]) * 60.0 ** "smh".index(unit)) <= 86400:
        raise UsageError(f"{flag}: {given!r} is not a duration from 1s to 24h. Write 60s or 5m.")
    return seconds


def format_duration(seconds: float) -> str:
    """Rounded up, as `parse_duration` reads it."""
    return f"{math.ceil(seconds / 60)}m" if seconds > 100 else f"{5 * math.ceil(seconds / 5)}s"


def format_rate(rate_bit_s: int) -> str:
    return f"{rate_bit_s / 1e9:.10g}gbit" if rate_bit_s >= 1e9 else f"{rate_bit_s / 1e6:.10g}mbit"


def parse_links(flag: str, listed: Listed) -> list[str]:
    """Normalizes the links. Native is first, because rate-limiting a socket has lasting effects."""
    rates = dict.fromkeys(link_bit_s(item) for item in split_list(flag, listed))
    emulated = [format_rate(rate) for rate in rates if rate is not None]
    return [NATIVE, *emulated] if None in rates else emulated
