"""Splits a log into lines, and removes the prefixes that launchers add."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Sequence
from typing import Any, cast

from commbench.core.errors import InputError, UnknownInputError
from commbench.core.units import MIB
from commbench.text.numbers import format_bytes
from commbench.text.wording import encodable

MAX_LINES = 2_000_000
# The rest of a longer line is ignored. Far longer ones are not from a log.
MAX_LINE_LENGTH, LINE_WINDOW_BYTES = 1000, 8 * MIB
CUT_SHORT = "its compressed data is cut short"
_COLOR = re.compile(r"\x1b(?:\[[0-9;?]{0,40}[A-Za-z]|\(B)")
# Open MPI tags each flush of a rank's output, so tags also appear within lines.
_MPI_TAG = re.compile(
    r"(?:[A-Z][a-z]{2} [A-Z][a-z]{2} [ 0-9][0-9] [0-9:]{8} [0-9]{4})?"
    r"(?:\[[^\[\]\s,]{1,80},[0-9]{1,9}\])?<std(?:out|err)>:"
)
# Docker's json-file driver, whose strings include their line ends.
_DOCKER_LINE = re.compile(r'(?m)^\ufeff?\{"log": ?("(?:[^"\\\n]|\\.)*+").*\} *(?:\n|\Z)')
_OPENING = re.compile("nThread|OSU ")
_HASH = re.compile(r"#(?=\s|$)")
_UNPACKERS: dict[bytes, Callable[[io.BufferedReader], io.BufferedIOBase]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.LZMAFile,
    b"BZh": bz2.BZ2File,
}
# What they raise for damaged data.
DAMAGE_ERRORS = (OSError, zlib.error, lzma.LZMAError)
Lines = Sequence[tuple[int, str]]


def check_lines(data: bytearray) -> None:
    for end in range(LINE_WINDOW_BYTES, len(data), LINE_WINDOW_BYTES):
        if all(data.find(mark, end - LINE_WINDOW_BYTES, end) < 0 for mark in (b"\n", b"\r")):
            limit = format_bytes(LINE_WINDOW_BYTES)
            raise UnknownInputError(f"it has a line longer than the limit of {limit}")
    if max(data.count(b"\n"), data.count(b"\r")) > MAX_LINES:
        raise UnknownInputError(f"it has more than the limit of {MAX_LINES:,} lines")


def unpacked(source: io.BufferedReader) -> io.BufferedIOBase:
    start = source.peek()
    unpack = next((one for magic, one in _UNPACKERS.items() if start.startswith(magic)), None)
    stream = unpack(source) if unpack else source
    if isinstance(stream, lzma.LZMAFile | bz2.BZ2File):
        # These would take a damaged second stream for the file's end.
        cast(Any, stream)._buffer.raw._trailing_error = ()
    return stream


def read_past(source: io.BufferedIOBase, data: bytearray, size_bytes: int) -> bool:
    """Extends `data` past `size_bytes`, or to the source's end. False if that is cut short."""
    try:
        while len(data) <= size_bytes and (piece := source.read1(MIB)):
            data += piece
    except EOFError:
        if not data:
            raise InputError(CUT_SHORT) from None
        return False
    except DAMAGE_ERRORS as error:
        if getattr(error, "errno", None):
            raise
        raise InputError(f"its compression is damaged ({error})") from None
    return True


def numbered_lines(text: str) -> Lines:
    numbered = enumerate(re.sub(r"\r++\n?", "\n", text).split("\n"), start=1)
    return [(number, line[:MAX_LINE_LENGTH]) for number, line in numbered if line]


def _logged_by_docker(line: re.Match[str]) -> str:
    try:
        return str(json.loads(line[1]))
    except ValueError:
        return line[0]


def plain_lines(text: str) -> Lines:
    if '{"log":' in text:
        text = encodable(_DOCKER_LINE.sub(_logged_by_docker, re.sub(r"\r\n?", "\n", text)))
    text = _COLOR.sub("", text).replace("\ufeff", "").replace("\xa0", " ")
    return numbered_lines(_MPI_TAG.sub("", text) if "<std" in text else text)


def streams_of(text: str) -> list[Lines]:
    """Numbered lines. If a tool like pdsh mixed several programs' output, one list per program."""
    lines = plain_lines(text)
    comments = [found for _, line in lines if (found := comment_of(line))]
    openers = {prefix for prefix, words in comments if _OPENING.match(words)}
    # Timestamps differ from line to line, so they are not mistaken for programs' prefixes.
    if len(openers) < 2 or "" in openers or not all(prefix in openers for prefix, _ in comments):
        return [lines]
    streams: dict[str, list[tuple[int, str]]] = {prefix: [] for prefix in sorted(openers)}
    lengths = sorted(set(map(len, openers)), reverse=True)
    for number, line in lines:
        if prefix := next((line[:n] for n in lengths if line[:n] in streams), None):
            streams[prefix].append((number, line))
    return list(streams.values())


def comment_of(line: str, bare: re.Pattern[str] | None = None) -> tuple[str, str] | None:
    """What a launcher or a logger put before a line's #, and what follows that.

    `bare` matches the comments that count without their #, which web pages take for a heading.
    """
    if found := _HASH.search(line) if "#" in line else None:
        return line[: found.start()], line[found.end() :].strip()
    return ("", line.strip()) if bare and bare.match(line) else None


def without_prefix(line: str, like: str) -> str:
    """Removes as many words as `like`, the prefix of the table's heading, has."""
    if not (words := like.split()):
        return line
    if re.fullmatch(r"\[[0-9]+\] ", like):
        # Intel's launcher also tags each flush.
        return line.replace(like, " ")
    if like[-1].isspace():
        return " ".join(line.split()[len(words) :])
    rest = " ".join(line.split()[len(words) - 1 :])
    # No space follows the prefix, so split at its last character, counting its occurrences.
    return rest.split(like[-1], words[-1].count(like[-1]))[-1]
