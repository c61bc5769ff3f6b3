"""The files to import: those named, those in folders and in tar archives, and standard input."""

import hashlib
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path, PurePath
from typing import Any, cast

from commbench.core.errors import InputError, UnknownInputError
from commbench.core.results import DIGEST_LENGTH, SourceFile
from commbench.core.units import MIB
from commbench.importers.archives import is_archive, members
from commbench.importers.importer import Content, Importer
from commbench.importers.log_text import read_past, unpacked
from commbench.text.numbers import format_bytes
from commbench.text.wording import encodable

STDIN = Path("-")
_OURS = {".parquet", ".journal", ".png", ".svg", ".pdf", ".html"}
# A trace lists its devices and process groups before its events.
SNIFFED_BYTES = 4 * MIB
Complain = Callable[[str], None]


@dataclass(frozen=True)
class Source:
    """Valid until the next one is asked for."""

    path: PurePath
    # Whether the user named it, and not only its folder or archive.
    is_named: bool
    file: io.BufferedReader
    size_bytes: int
    written_at: datetime

    @property
    def name(self) -> str:
        return encodable(self.path.name)

    def read(
        self, importers: Iterable[Importer[Any]], earlier_sizes: Iterable[int]
    ) -> tuple[Importer[Any], Content]:
        """Also the first importer that recognizes it. It may have grown from `earlier_sizes`."""
        stream, data = unpacked(self.file), bytearray()
        is_misnamed = stream is self.file and self.path.suffix in (".gz", ".xz", ".bz2")
        is_whole = read_past(stream, data, SNIFFED_BYTES)
        importer = next(one for one in importers if one.recognizes(bytes(data)))
        if self.size_bytes <= (limit := importer.max_bytes):
            is_whole = is_whole and read_past(stream, data, limit)
        if max(self.size_bytes, len(data)) > limit:
            # The folder of a job's dumps can hold its models too.
            is_binary = b"\0" * 8 in data[:4096]
            raise (UnknownInputError if is_binary else InputError)(
                f"it is larger than the limit of {format_bytes(limit)} per {importer.noun}"
            )
        *starts, whole = _identities(data, {size for size in earlier_sizes if size < len(data)})
        return importer, Content(
            self.path, self.written_at, data, whole, frozenset(starts), is_whole, is_misnamed
        )


def _identities(data: bytearray, sizes: set[int]) -> Iterator[SourceFile]:
    """Of its first bytes for each size, and then of all."""
    digest = hashlib.sha256()
    for start, end in pairwise([0, *sorted(sizes), len(data)]):
        digest.update(memoryview(data)[start:end])
        yield SourceFile(end, digest.hexdigest()[:DIGEST_LENGTH])


def sources(path: Path, is_named: bool, complain: Complain) -> Iterator[Source]:
    """An archive has several."""
    if path == STDIN:
        stream = cast(io.BufferedReader, sys.stdin.buffer)
        yield Source(PurePath("standard input"), True, stream, 0, datetime.now(UTC))
        return
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if is_archive(path):
                yield from _members(path, file)
            else:
                yield Source(path, is_named, file, status.st_size, _date(status.st_mtime))
    except (OSError, InputError) as error:
        complain(f"{path}: {getattr(error, 'strerror', None) or error}")


def _members(path: Path, file: io.BufferedReader) -> Iterator[Source]:
    for member, stream in members(file):
        if _is_wanted(inner := PurePath(member.name.lstrip("/"))):
            yield Source(path / inner, False, stream, member.size, _date(member.mtime))


def _date(timestamp: float) -> datetime:
    return datetime.fromtimestamp(min(max(timestamp, 0), 2**33), UTC)


def _is_wanted(path: PurePath) -> bool:
    return not path.name.startswith(".") and path.suffix.lower() not in _OURS


def files(paths: Sequence[Path], complain: Complain) -> Iterator[tuple[Path, bool]]:
    """Each with whether the user named it."""

    def on_error(error: OSError) -> None:
        complain(f"{error.filename}: {error.strerror}")

    for path in paths:
        if path == STDIN or not os.path.isdir(path):  # noqa: PTH112 (Path's version can raise)
            yield path, True
            continue
        for parent, folders, names in os.walk(path, onerror=on_error):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for file in (Path(parent, name) for name in sorted(names)):
                if _is_wanted(file) and file.is_file():
                    yield file, False
