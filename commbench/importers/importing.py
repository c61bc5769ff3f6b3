"""Reads logs and traces, and stores their runs."""

import contextlib
import hashlib
import tarfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import accumulate
from pathlib import Path

from commbench.core.errors import UsageError
from commbench.core.grouping import group_by
from commbench.core.results import Run
from commbench.core.text import few
from commbench.importers.log_text import LogError, NoLogError
from commbench.importers.logged import Hints
from commbench.importers.runs import read_log
from commbench.importers.sources import Source, sources
from commbench.importers.traces.jobs import jobs_of
from commbench.importers.traces.rank_trace import RankTrace, read_trace
from commbench.importers.traces.runs import JobAnalysis, file_name
from commbench.store.parquet import run_ids_in, table_of, write_table

# A file takes longer to write and read than a log's rows do, so a large import shares files.
MAX_SINGLE_FILES, BATCH_ROWS, _BATCH = 256, 100_000, "imports"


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
    reader, stored = _Reader(hints, note), _stored(folder)
    # Ids that differ only in the last part are one log, imported with different flags.
    twins = {run_id.rpartition("-")[0]: path for run_id, path in stored.items()}
    runs: dict[str, Run] = {}
    for run, name in reader.runs(paths):
        twin = twins.get(run.run_id.rpartition("-")[0])
        if twin and run.run_id not in stored and run.run_id not in runs:
            note(f"{twin} also has {run.log}, imported with other flags. Delete one.")
        path = stored.get(run.run_id, folder / name)
        runs.setdefault(run.run_id, replace(run, label=label, path=path))
    fresh = [run for run in runs.values() if not (run.path and run.path.exists())]
    written = {run.run_id: run for run in _store(fresh, folder)}
    done = reader.done
    done.runs, done.known = list((runs | written).values()), len(runs) - len(written)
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


def _stored(folder: Path) -> dict[str, Path]:
    """The file of each run that was imported from a log."""
    found = {path.stem.removeprefix("import-"): path for path in folder.glob("import-*.parquet")}
    for path in folder.glob(f"{_BATCH}-*.parquet"):
        found |= dict.fromkeys(run_ids_in(path), path)
    return found


def _store(runs: Sequence[Run], folder: Path) -> Iterator[Run]:
    """Yields those that no other import stored first."""
    of_logs = [run for run in runs if not run.results[0].case.scope]
    is_large = len(of_logs) > MAX_SINGLE_FILES
    batches = [[run] for run in runs if not is_large or run.results[0].case.scope]
    ends = accumulate(len(run.results) * len(run.ranks) for run in of_logs if is_large)
    for own in group_by(
        zip(ends, of_logs, strict=False), lambda one: one[0] // BATCH_ROWS
    ).values():
        name = hashlib.sha256("".join(run.run_id for _, run in own).encode()).hexdigest()[:12]
        batches.append([replace(run, path=folder / f"{_BATCH}-{name}.parquet") for _, run in own])
    for batch in batches:
        assert batch[0].path
        with contextlib.suppress(FileExistsError):
            write_table(table_of(*batch), batch[0].path)
            yield from batch
