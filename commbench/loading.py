"""Finds and reads the runs and jobs among files and folders."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from commbench.core.errors import UsageError
from commbench.core.results import Result, Run
from commbench.jobs.format_8 import has_totals, job_with_totals
from commbench.jobs.hangs.parquet import is_snapshot, snapshot_in
from commbench.jobs.parquet import job_in
from commbench.jobs.record import Job
from commbench.store.formats import ForeignError, UnreadableError
from commbench.store.journal import read_journal
from commbench.store.parquet import runs_in
from commbench.store.tables import reading_table

Note = Callable[[str], None]


def read_results(path: Path) -> list[Result]:
    with reading_table(path) as table:
        if is_snapshot(table):
            return [snapshot_in(table, path)]
        if "job_calls" in table.column_names:
            return [job_in(table, path)]
        return [job_with_totals(table, path)] if has_totals(table) else [*runs_in(table, path)]


_READERS: dict[str, Callable[[Path], list[Result]]] = {
    ".parquet": read_results,
    ".journal": lambda path: [read_journal(path)],
}
# Images and notes that people keep next to results. These are skipped silently.
_COMPANIONS = {".png", ".svg", ".pdf", ".md", ".html"}


def load_results(paths: Sequence[Path], note: Note, skips_damaged: bool = True) -> list[Result]:
    """The runs, oldest first. An unreadable file is an error if named, and skipped in a folder."""
    found: list[Result] = []
    for path in paths:
        try:
            found += _folder_runs(path, note, skips_damaged) if path.is_dir() else _read(path)
        except UnreadableError as error:
            raise UsageError(f"Cannot read {path}: {error}.") from None
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if not found:
        raise UsageError(
            f"No results in {', '.join(map(str, paths))}. "
            "Measure some first: commbench allreduce --sizes 1M..256M"
        )
    return _distinct(found)


def _distinct(found: list[Result]) -> list[Result]:
    """Oldest first. Copies of a file, or a journal left next to its result, count as one run."""
    found.sort(key=_completeness)
    unique = {run.run_id: run for run in found}
    return sorted(unique.values(), key=lambda run: run.order)


def _completeness(result: Result) -> tuple[bool, int]:
    if isinstance(result, Run):
        return result.outcome != "unfinished", len(result.results)
    return True, len(result.records) if isinstance(result, Job) else 0


def _folder_runs(folder: Path, note: Note, skips_damaged: bool) -> list[Result]:
    if runs := own_results(folder, note, skips_damaged):
        return runs
    holding = []
    for child in _entries(folder):
        try:
            found = own_results(child, note, skips_damaged) if child.is_dir() else []
        except OSError as error:
            note(f"Skipped {child}: {error.strerror}.")
            continue
        if found:
            holding.append(str(child))
            runs += found
    if runs:
        note(f"{folder} has no runs of its own; reading its subfolders: {', '.join(holding)}.")
    return runs


def _entries(folder: Path) -> Iterable[Path]:
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))


def own_results(folder: Path, note: Note, skips_damaged: bool = True) -> list[Result]:
    runs = []
    for path in _entries(folder):
        if path.is_dir() or path.suffix.lower() in _COMPANIONS:
            continue
        try:
            if path.suffix.lower() not in _READERS:
                raise ForeignError
            runs += _read(path)
        except UnreadableError as error:
            if not (skips_damaged or isinstance(error, ForeignError)):
                raise UsageError(f"Cannot read {path}: {error}.") from None
            note(f"Skipped {path}: {error}.")
    return _distinct(runs)


def _read(path: Path) -> list[Result]:
    if not path.is_file():
        raise UnreadableError("not a regular file" if path.exists() else "no such file or folder")
    try:
        return _READERS.get(path.suffix.lower(), read_results)(path)
    except OSError as error:
        raise UnreadableError(error.strerror) from None
