"""Reads logs and traces, and stores their runs."""

import tarfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

import pyarrow as pa

from commbench.core.errors import UsageError
from commbench.core.results import Run
from commbench.core.text import few
from commbench.importers.log_text import LogError, NoLogError
from commbench.importers.logged import Hints
from commbench.importers.runs import read_log
from commbench.importers.sources import Source, sources
from commbench.importers.traces.jobs import jobs_of
from commbench.importers.traces.rank_trace import RankTrace, read_trace
from commbench.importers.traces.runs import JobAnalysis, file_name
from commbench.store.parquet import table_of, write_table

# Arrow's writes and the disk syncs run in threads while the next log is read.
WRITERS = 4
MAX_WAITING = 16


@dataclass
class Imported:
    logs: int = 0
    traces: int = 0
    runs: list[Run] = field(default_factory=list)
    # Of those, how many the folder had already.
    known: int = 0
    problems: list[str] = field(default_factory=list)

    def check(self) -> None:
        lines = [f"Cannot import {problem}." for problem in self.problems]
        if len(lines) > 1:
            raise UsageError(
                f"{len(lines)} files or tests were not imported; see above.", "\n".join(lines)
            )
        if lines or not self.runs:
            raise UsageError(lines[0] if lines else "Found no log with results, and no trace.")


def import_logs(
    paths: Sequence[Path],
    folder: Path,
    hints: Hints,
    label: str | None,
    note: Callable[[str], None],
) -> Imported:
    """Other files are skipped in a folder, and reported as problems if named."""
    reader, seen = _Reader(hints, note), set()
    done = reader.done
    # Files whose names differ only in the last part are one log, imported with different flags.
    present = {path.name.rpartition("-")[0]: path for path in folder.glob("import-*.parquet")}
    with ThreadPoolExecutor(WRITERS) as writers:
        queue = _WriteQueue(writers)
        for run, name in reader.runs(paths):
            if run.run_id in seen:
                continue
            seen.add(run.run_id)
            if (twin := present.get(name.rpartition("-")[0], folder / name)).name != name:
                note(f"{twin} also has {run.log}, imported with other flags. Delete one.")
            done.runs.append(replace(run, label=label, path=folder / name))
            queue.add(done.runs[-1], folder / name)
    done.known = len(done.runs) - queue.count_written()
    if reader.skipped:
        note(f"Skipped files that are not logs or traces: {few(reader.skipped, 5)}.")
    return done


class _Reader:
    def __init__(self, hints: Hints, note: Callable[[str], None]) -> None:
        self._hints, self._note = hints, note
        self._traces: dict[RankTrace, datetime] = {}
        self.done = Imported()
        self.skipped: list[str] = []

    def runs(self, paths: Sequence[Path]) -> Iterator[tuple[Run, str]]:
        """With the names of their files. Traces come last, because a job can span any files."""
        for source in sources(paths, self.done.problems.append):
            try:
                runs = self._read(source)
            except (LogError, OSError, tarfile.TarError, MemoryError) as error:
                if isinstance(error, NoLogError) and not source.is_named:
                    self.skipped.append(str(source.path))
                else:
                    cause = getattr(error, "strerror", None) or str(error) or "out of memory"
                    self.done.problems.append(f"{source.path}: {cause}")
                continue
            yield from ((run, f"import-{run.run_id}.parquet") for run in runs)
        for job in jobs_of(self._traces, self._hints.ranks):
            run = JobAnalysis(job).run(self._traces[job.first])
            yield run, file_name(run)

    def _read(self, source: Source) -> list[Run]:
        text, is_trace = source.read()
        if is_trace:
            self._traces |= dict.fromkeys(read_trace(text, source.path), source.written_at)
            self.done.traces += 1
            return []
        reading = read_log(text, source.name, source.written_at, self._hints)
        self.done.logs += bool(reading.runs)
        self.done.problems += [f"{source.path}: {problem}" for problem in reading.problems]
        for remark in dict.fromkeys(reading.notes):
            self._note(f"{source.path}: {remark}.")
        return reading.runs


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
