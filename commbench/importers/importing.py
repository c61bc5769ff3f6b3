"""Reads logs and traces, and stores their runs."""

import re
import tarfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from commbench.core.errors import UsageError
from commbench.core.results import Run
from commbench.importers.log_text import CUT_SHORT, LogError, NoLogError
from commbench.importers.logged import Hints
from commbench.importers.runs import read_log
from commbench.importers.sources import Source, sources
from commbench.importers.superseding import FreshRun, ImportFolder
from commbench.importers.traces.jobs import jobs_of
from commbench.importers.traces.rank_trace import RankTrace, read_trace
from commbench.importers.traces.runs import JobAnalysis
from commbench.text.wording import few

# A file with such a name is damaged if it cannot be read, and not merely something else.
_SURELY_INPUT = re.compile(r"\.trace\.json(\.\w+)?$")


@dataclass
class Imported:
    logs: int = 0
    traces: int = 0
    runs: list[Run] = field(default_factory=list)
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
    target = ImportFolder(folder)
    reader = _Reader(hints, note, target)
    done = reader.done
    done.runs, done.known, done.replaced = target.store(list(reader.runs(paths)), label, note)
    if reader.skipped:
        note(f"Skipped files that are not logs or traces: {few(reader.skipped, 5)}.")
    return done


class _Reader:
    def __init__(self, hints: Hints, note: Callable[[str], None], target: ImportFolder) -> None:
        self._hints, self._note, self._target = hints, note, target
        self._traces: dict[RankTrace, datetime] = {}
        self.done = Imported()
        self.skipped: list[str] = []

    def runs(self, paths: Sequence[Path]) -> Iterator[FreshRun]:
        """Traces come last, because a job can span any files."""
        for source in sources(paths, self.done.problems.append):
            try:
                runs = self._read(source)
            except (LogError, OSError, tarfile.TarError, MemoryError) as error:
                is_expected = source.is_named or _SURELY_INPUT.search(source.name)
                if isinstance(error, NoLogError) and not is_expected:
                    self.skipped.append(str(source.path))
                else:
                    cause = getattr(error, "strerror", None) or str(error) or "out of memory"
                    self.done.problems.append(f"{source.path}: {cause}")
                continue
            yield from runs
        for job in jobs_of(self._traces, self._hints.ranks, self._note):
            run = JobAnalysis(job).run(written_at := self._traces[job.first])
            yield FreshRun(run, frozenset(run.source_files or ()), written_at)

    def _read(self, source: Source) -> list[FreshRun]:
        content = source.read(self._target.earlier_sizes(source.name))
        if content.is_trace:
            self._traces |= dict.fromkeys(read_trace(content, source.path), source.written_at)
            self.done.traces += 1
            return []
        reading = read_log(content.text, source.name, source.written_at, self._hints)
        if not content.is_whole:
            reading.problems.append(f"{CUT_SHORT}, so only its first rows were read")
        self.done.logs += bool(reading.runs)
        self.done.problems += [f"{source.path}: {problem}" for problem in reading.problems]
        for remark in dict.fromkeys(reading.notes):
            self._note(f"{source.path}: {remark}.")
        files = frozenset() if reading.problems else content.starts | {content.file}
        runs = (replace(run, source_files=(content.file,)) for run in reading.runs)
        return [FreshRun(run, files, source.written_at) for run in runs]
