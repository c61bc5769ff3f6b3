"""Reads logs, traces and dumps, and stores their results."""

import re
import tarfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from commbench.core.errors import InputError, UnknownInputError, UsageError
from commbench.core.results import Result
from commbench.host.parallel import read_in_parallel
from commbench.importers.importer import Importer, Reading
from commbench.importers.logged import Hints
from commbench.importers.logs import DUMPS, LOGS
from commbench.importers.other_formats import SEARCHED_BYTES, other_format
from commbench.importers.sources import Source, files, sources
from commbench.importers.superseding import ImportFolder
from commbench.importers.traces import TRACES
from commbench.text.wording import few

# The first that recognizes a file reads it.
IMPORTERS: list[Importer[Any]] = [DUMPS, TRACES, LOGS]
# A file with such a name is damaged if it cannot be read, and not merely something else.
_SURELY_INPUT = re.compile(r"\.trace\.json(\.\w+)?$")
_USE_PROFILER = "record the job with commbench profile or torch.profiler"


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
            raise UsageError(
                lines[0] if lines else "Found no log with results, and no trace or dump."
            )


@dataclass(frozen=True)
class _Outcome:
    """Of one file. Its notes and problems begin with its path."""

    reading: Reading[Any]
    # An index, since this comes from another process.
    importer: int | None = None
    skipped: str | None = None


def _read(source: Source, hints: Hints, target: ImportFolder) -> _Outcome:
    start = b""
    try:
        start = source.file.peek()
        importer, content = source.read(IMPORTERS, target.earlier_sizes(source.name))
        start = bytes(content.data[:SEARCHED_BYTES])
        reading = importer.read(content, hints)
    except (InputError, OSError, tarfile.TarError, MemoryError) as error:
        is_expected = source.is_named or _SURELY_INPUT.search(source.name)
        cause = getattr(error, "strerror", None) or str(error) or "out of memory"
        if other := other_format(source.name, start):
            cause = f"it is {other}, which commbench does not read; {_USE_PROFILER}"
        if (other or isinstance(error, UnknownInputError)) and not is_expected:
            return _Outcome(Reading(), skipped=f"{source.path}{f' ({other})' if other else ''}")
        return _Outcome(Reading(problems=[f"{source.path}: {cause}"]))
    notes = [f"{source.path}: {remark}." for remark in dict.fromkeys(reading.notes)]
    problems = [f"{source.path}: {problem}" for problem in reading.problems]
    return _Outcome(Reading(reading.records, notes, problems), IMPORTERS.index(importer))


def import_logs(
    paths: Sequence[Path],
    folder: Path,
    hints: Hints,
    label: str | None,
    note: Callable[[str], None],
) -> Imported:
    """Other files are skipped in a folder, and reported as problems if named."""
    target, done, skipped = ImportFolder(folder), Imported(), list[str]()
    records: dict[Callable[..., Any], list[Any]] = {one.join: [] for one in reversed(IMPORTERS)}
    named = dict(files(paths, done.problems.append))

    def read(path: Path) -> list[_Outcome]:
        problems: list[str] = []
        found = [_read(one, hints, target) for one in sources(path, named[path], problems.append)]
        return [*found, _Outcome(Reading(problems=problems))]

    for one in chain.from_iterable(read_in_parallel(read, list(named))):
        if one.importer is not None:
            records[(importer := IMPORTERS[one.importer]).join] += one.reading.records
            done.files[importer.noun] += bool(one.reading.records)
        done.problems += one.reading.problems
        skipped += filter(None, [one.skipped])
        for remark in one.reading.notes:
            note(remark)
    fresh = [one for join, own in records.items() for one in join(own, hints, note)]
    done.results, done.known, done.replaced = target.store(fresh, label, note)
    if skipped:
        note(
            f"Skipped files that are not logs, traces or dumps that commbench reads: "
            f"{few(skipped, 5)}."
        )
    return done
