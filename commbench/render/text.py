"""Writes lines for people. Users' text stays text: nothing here interprets markup."""

from __future__ import annotations

import sys
import textwrap
import unicodedata

WIDTH = 80


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot steer a terminal."""
    return "".join(ascii(char)[1:-1] if _steers(char) else char for char in text)


def _steers(char: str) -> bool:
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
