"""The journal of a run in progress: a JSON line for the run, then one for each result."""

import json
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from commbench.core.results import CaseResult, Run, superseded
from commbench.store import formats
from commbench.store.formats import UnreadableError

_RESULT = TypeAdapter(CaseResult)
_OPENING = b'{"commbench_format":'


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
        file.writelines(line + b"\n" for line in lines)
        file.flush()
        os.fsync(file.fileno())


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
            if number == 1 or line.endswith((b"\n", b"\r")):
                raise UnreadableError(f"damaged (line {number} is not JSON)") from None
    header, *results = records
    version = formats.checked_version(header["commbench_format"])
    if not isinstance(header.get("run"), dict):
        raise UnreadableError("damaged (line 1 describes no run)")
    run = formats.validated_run({**header["run"], "results": results, "path": path}, version)
    return replace(run, results=superseded(run.results))
