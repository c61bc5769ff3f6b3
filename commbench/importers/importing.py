"""Reads logs and traces, and stores their results."""

import re
import tarfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from commbench.core.errors import InputError, UnknownInputError, UsageError
from commbench.core.results import Result
from commbench.importers.importer import Importer
from commbench.importers.logged import Hints
from commbench.importers.logs import LOGS
from commbench.importers.sources import sources
from commbench.importers.superseding import ImportFolder
from commbench.importers.traces import TRACES
from commbench.text.wording import few

# The first that recognizes a file reads it.
IMPORTERS: list[Importer[Any]] = [TRACES, LOGS]
# A file with such a name is damaged if it cannot be read, and not merely something else.
_SURELY_INPUT = re.compile(r"\.trace\.json(\.\w+)?$")


@dataclass
class Imported:
    # How many were read, by their importer's noun.
    files: Counter[str] = field(default_factory=Counter)
    results: list[Result] = field(default_factory=list)
    # Of those, how many the folder had already; and how many earlier results they replace.
    known: int = 0
    replaced: int = 0
    problems: list[str] = field(default_factory=list)

    def check(self) -> None:
        lines = [f"Cannot import {problem}." for problem in self.problems]
        if len(lines) > 1:
            raise UsageError(
                f"{len(lines)} files or tests were not imported; see above.", "\n".join(lines)
            )
        if lines or not self.results:
            raise UsageError(lines[0] if lines else "Found no log with results, and no trace.")


def import_logs(
    paths: Sequence[Path],
    folder: Path,
    hints: Hints,
    label: str | None,
    note: Callable[[str], None],
) -> Imported:
    """Other files are skipped in a folder, and reported as problems if named."""
    target, done, skipped = ImportFolder(folder), Imported(), []
    records: dict[Importer[Any], list[Any]] = {one: [] for one in reversed(IMPORTERS)}
    for source in sources(paths, done.problems.append):
        try:
            importer, content = source.read(IMPORTERS, target.earlier_sizes(source.name))
            reading = importer.read(content, hints)
        except (InputError, OSError, tarfile.TarError, MemoryError) as error:
            is_expected = source.is_named or _SURELY_INPUT.search(source.name)
            if isinstance(error, UnknownInputError) and not is_expected:
                skipped.append(str(source.path))
            else:
                cause = getattr(error, "strerror", None) or str(error) or "out of memory"
                done.problems.append(f"{source.path}: {cause}")
            continue
        records[importer] += reading.records
        done.files[importer.noun] += bool(reading.records)
        done.problems += [f"{source.path}: {problem}" for problem in reading.problems]
        for remark in dict.fromkeys(reading.notes):
            note(f"{source.path}: {remark}.")
    fresh = [one for importer, own in records.items() for one in importer.join(own, hints, note)]
    done.results, done.known, done.replaced = target.store(fresh, label, note)
    if skipped:
        note(f"Skipped files that are not logs or traces: {few(skipped, 5)}.")
    return done
