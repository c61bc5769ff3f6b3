"""Formats text for people. Nothing here interprets markup."""

import sys
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import groupby

WIDTH = 80


def encodable(text: str) -> str:
    """Replaces the invalid bytes that file names and variables can hold, which JSON cannot."""
    return text.encode(errors="replace").decode()


def printable(text: str) -> str:
    """`text` with control characters escaped, so that it cannot control a terminal."""
    return "".join(ascii(char)[1:-1] if _is_control(char) else char for char in text)


def _is_control(char: str) -> bool:
    reorders = unicodedata.bidirectional(char) in ("LRO", "RLO", "LRE", "RLE", "LRI", "RLI")
    return reorders or unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp")


def wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        printable(text),
        WIDTH,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def note_lines(text: str) -> list[str]:
    return wrapped(f"Note: {text}", indent="      ")


def note(text: str) -> None:
    print(*note_lines(text), sep="\n", file=sys.stderr)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def joined(*parts: object) -> str:
    """The parts that are not empty, None or False, separated by commas."""
    return ", ".join(str(part) for part in parts if part)


def listed(names: Sequence[str]) -> str:
    """As in "a, b and c"."""
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]


def few(names: Iterable[str], most: int = 3, separator: str = ", ") -> str:
    """The first distinct names, and how many more there are."""
    distinct = list(dict.fromkeys(names))
    shown = separator.join(distinct[:most])
    return f"{shown} and {len(distinct) - most} more" if len(distinct) > most else shown


def rank_list(ranks: Iterable[int]) -> str:
    """As in "rank 3" or "ranks 0-3, 8"."""
    ordered = sorted(ranks)
    runs = groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0])
    ranges = ([rank for _, rank in run] for _, run in runs)
    shown = few((f"{one[0]}-{one[-1]}" if len(one) > 1 else str(one[0]) for one in ranges), 8)
    return f"ranks {shown}" if len(ordered) > 1 else f"rank {shown}"
