"""Finds the logs among files and folders, and stores their runs."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa

from commbench.core.errors import UsageError
from commbench.core.results import Run
from commbench.core.text import decode, few
from commbench.importers.log_text import LogError, NoLogError, check_size, read_text
from commbench.importers.logged import Hints
from commbench.importers.runs import Reading, read_log
from commbench.store.parquet import table_of, write_table

STDIN = Path("-")
_OURS = {".parquet", ".journal", ".png", ".svg", ".pdf", ".html"}
# Arrow's writes and the disk syncs run in threads while the next log is read.
WRITERS = 4
MAX_WAITING = 16


@dataclass
class Imported:
    logs: int = 0
    runs: list[Run] = field(default_factory=list)
    # Of those, how many the folder had already.
    known: int = 0
    problems: list[str] = field(default_factory=list)

    def check(self) -> None:
        lines = [f"Cannot import {problem}." for problem in self.problems]
        if len(lines) > 1:
            raise UsageError(
                f"{len(lines)} logs or tests were not imported; see above.", "\n".join(lines)
            )
        if lines or not self.runs:
            raise UsageError(lines[0] if lines else "Found no log with results.")


def import_logs(
    paths: Sequence[Path],
    folder: Path,
    hints: Hints,
    label: str | None,
    note: Callable[[str], None],
) -> Imported:
    """Files that are not logs are skipped in a folder, and reported as problems if named."""
    done, skipped, seen = Imported(), [], set()
    # Files whose names differ only in the last part are one log, imported with different flags.
    present = {path.name.rpartition("-")[0]: path for path in folder.glob("import-*.parquet")}
    with ThreadPoolExecutor(WRITERS) as writers:
        queue = _WriteQueue(writers)
        for path, is_named in _files(paths, done.problems):
            try:
                reading = _read(path, hints)
            except (LogError, OSError) as error:
                if isinstance(error, NoLogError) and not is_named:
                    skipped.append(str(path))
                else:
                    done.problems.append(f"{_name(path)}: {getattr(error, 'strerror', error)}")
                continue
            done.logs += bool(reading.runs)
            done.problems += [f"{_name(path)}: {text}" for text in reading.problems]
            for text in dict.fromkeys(reading.notes):
                note(f"{_name(path)}: {text}.")
            for run in reading.runs:
                if run.run_id in seen:
                    continue
                seen.add(run.run_id)
                target = folder / f"import-{run.run_id}.parquet"
                if (twin := present.get(target.name.rpartition("-")[0], target)) != target:
                    note(f"{twin} also has {_name(path)}, imported with other flags. Delete one.")
                done.runs.append(replace(run, label=label, path=target))
                queue.add(done.runs[-1], target)
    done.known = len(done.runs) - queue.count_written()
    if skipped:
        note(f"Skipped files that are not logs: {few(skipped, 5)}.")
    return done


class _WriteQueue:
    """Stores the runs that have no file yet, with few tables in memory at once."""

    def __init__(self, writers: ThreadPoolExecutor) -> None:
        self._writers = writers
        self._writes: list[Future[bool]] = []

    def add(self, run: Run, path: Path) -> None:
        if path.exists():
            return
        # The table is built here, because a writer thread would compete for the GIL.
        self._writes.append(self._writers.submit(_store, table_of(run), path))
        if len(self._writes) > MAX_WAITING:
            self._writes[-MAX_WAITING - 1].result()

    def count_written(self) -> int:
        return sum(write.result() for write in self._writes)


def _store(table: pa.Table, path: Path) -> bool:
    """False if another import came first."""
    try:
        write_table(table, path)
    except FileExistsError:
        return False
    return True


def _files(paths: Sequence[Path], problems: list[str]) -> Iterator[tuple[Path, bool]]:
    def complain(error: OSError) -> None:
        problems.append(f"{error.filename}: {error.strerror}")

    for path in paths:
        if path == STDIN or not os.path.isdir(path):  # noqa: PTH112 (Path's version can raise)
            yield path, True
            continue
        for parent, folders, names in os.walk(path, onerror=complain):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for file in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
                if file.suffix.lower() not in _OURS and file.is_file():
                    yield file, False


def _read(path: Path, hints: Hints) -> Reading:
    if path == STDIN:
        return read_log(read_text(sys.stdin.buffer), _name(path), datetime.now(UTC), hints)
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        check_size(status.st_size)
        name = decode(os.fsencode(path.name))
        return read_log(read_text(file), name, datetime.fromtimestamp(status.st_mtime, UTC), hints)


def _name(path: Path) -> str:
    return "standard input" if path == STDIN else str(path)
