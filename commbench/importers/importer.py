"""What an importer declares. Each reads one type of file, whether text or binary."""

import codecs
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import PurePath
from typing import Generic, TypeVar

from commbench.core.files import decode
from commbench.core.results import Result, SourceFile
from commbench.core.units import MIB
from commbench.importers.logged import Hints

Record = TypeVar("Record")


@dataclass(frozen=True)
class Content:
    """A file, unpacked."""

    path: PurePath
    written_at: datetime
    data: bytearray
    file: SourceFile
    # What the file was at each of its earlier sizes.
    starts: frozenset[SourceFile]
    is_whole: bool
    # Its name says that it is compressed, but it is not.
    is_misnamed: bool

    def take_text(self) -> str:
        """Frees the bytes, of which there can be gigabytes."""
        text = decode(self.data)
        self.data.clear()
        return text

    def take_utf8(self) -> bytearray:
        """`take_text` as valid UTF-8. Going piece by piece never holds the file twice."""
        encoding, pieces, text = json.detect_encoding(self.data), [], bytearray()
        while self.data:
            pieces.append(bytes(self.data[-MIB:]))
            del self.data[-MIB:]
        for piece in codecs.iterdecode(
            (pieces.pop() for _ in range(len(pieces))), encoding, "replace"
        ):
            text += piece.encode()
        return text


@dataclass
class Reading(Generic[Record]):
    records: list[Record] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The reason for each part of the file that could not be imported.
    problems: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class FreshResult:
    """A result as it is read now."""

    result: Result
    # Its files, and what they were before they grew. Empty if a part could not be read.
    files: frozenset[SourceFile]
    written_at: datetime
    # Its hosts and process ids, by which it gets the files of NCCL_DEBUG_FILE, and its own folder.
    processes: frozenset[tuple[str, str]] = frozenset()
    folder: PurePath | None = None


@dataclass(frozen=True)
class Importer(Generic[Record]):
    noun: str
    max_bytes: int
    # Takes the file's first bytes.
    recognizes: Callable[[bytes], bool]
    read: Callable[[Content, Hints], Reading[Record]]
    # Takes the records of all files, since a result can span several, and a function for notes.
    # Importers that share it have their records joined together.
    join: Callable[[Sequence[Record], Hints, Callable[[str], None]], Iterable[FreshResult]]
