"""Finds and reads the runs among files and folders."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from commbench.core.errors import UsageError
from commbench.core.results import Run
from commbench.store.formats import ForeignError, UnreadableError
from commbench.store.journal import read_journal
from commbench.store.parquet import read_runs

Note = Callable[[str], None]

_READERS: dict[str, Callable[[Path], list[Run]]] = {
    ".parquet": read_runs,
    ".journal": lambda path: [read_journal(path)],
}
# Images and notes that people keep next to results. These are skipped silently.
_COMPANIONS = {".png", ".svg", ".pdf", ".md", ".html"}


def load_runs(paths: Sequence[Path], note: Note, skips_damaged: bool = True) -> list[Run]:
    """The runs, oldest first. An unreadable file is an error if named, and skipped in a folder."""
    found: list[Run] = []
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


def _distinct(found: list[Run]) -> list[Run]:
    """Oldest first. Copies of a file, or a journal left next to its result, count as one run."""
    found.sort(key=lambda run: (run.outcome != "unfinished", len(run.results)))
    unique = {run.run_id: run for run in found}
    return sorted(unique.values(), key=lambda run: run.order)


def _folder_runs(folder: Path, note: Note, skips_damaged: bool) -> list[Run]:
    if runs := own_runs(folder, note, skips_damaged):
        return runs
    holding = []
    for child in _entries(folder):
        try:
            found = own_runs(child, note, skips_damaged) if child.is_dir() else []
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


def own_runs(folder: Path, note: Note, skips_damaged: bool = True) -> list[Run]:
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


def _read(path: Path) -> list[Run]:
    if not path.is_file():
        raise UnreadableError("not a regular file" if path.exists() else "no such file or folder")
    try:
        return _READERS.get(path.suffix.lower(), read_runs)(path)
    except OSError as error:
        raise UnreadableError(error.strerror) from None
