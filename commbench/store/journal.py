"""The journal of a run in progress: a JSON line for the run, then one for each result."""

import json
import os
import zlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from commbench.core.results import CaseResult, Run, superseded
from commbench.store import formats
from commbench.store.formats import UnreadableError

_RESULT = TypeAdapter(CaseResult)
_OPENING = b'{"commbench_format":'
_CHECKSUM, _CHECKED_SINCE = b',"crc32":', 8


def start_journal(run: Run, path: Path) -> None:
    header = {
        "commbench_format": formats.FORMAT_VERSION,
        "run": formats.RUN.dump_python(replace(run), mode="json"),
    }
    _write(path, "xb", [json.dumps(header).encode()])


def append_results(results: Iterable[CaseResult], path: Path) -> None:
    _write(path, "ab", map(_RESULT.dump_json, results))


def _write(path: Path, mode: str, lines: Iterable[bytes]) -> None:
    with path.open(mode) as file:
        file.writelines(_with_checksum(line[:-1]) + b"\n" for line in lines)
        file.flush()
        os.fsync(file.fileno())


def _with_checksum(start: bytes) -> bytes:
    """Ends a JSON object with the checksum of its text so far."""
    return b"%s%s%d}" % (start, _CHECKSUM, zlib.crc32(start))


def read_journal(path: Path) -> Run:
    with path.open("rb") as file:
        if file.read(len(_OPENING)) != _OPENING:
            raise UnreadableError("not a commbench journal")
        lines = (_OPENING + file.read()).splitlines(keepends=True)
    records = []
    for number, line in enumerate(lines, start=1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except (ValueError, RecursionError):
            # A case with no line end was cut off as it was written.
            if (
                number == 1
                or line.endswith((b"\n", b"\r"))
                or _CHECKSUM in line.rpartition(b"}")[0]
            ):
                raise UnreadableError(f"damaged (line {number} is not JSON)") from None
    header, *results = records
    version = formats.checked_version(header["commbench_format"])
    for number, line in enumerate(map(bytes.strip, lines[: len(records)]), start=1):
        is_checked = version >= _CHECKED_SINCE or _CHECKSUM in line
        if line and is_checked and line != _with_checksum(line.rpartition(_CHECKSUM)[0]):
            raise UnreadableError(f"damaged (line {number} does not match its checksum)")
    if not isinstance(header.get("run"), dict):
        raise UnreadableError("damaged (line 1 describes no run)")
    run = formats.validated_run({**header["run"], "results": results, "path": path}, version)
    return replace(run, results=superseded(run.results))
