"""Stores imported runs, in place of the results that the same files gave before."""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import accumulate
from pathlib import Path

from commbench.core.errors import UsageError
from commbench.core.grouping import group_by
from commbench.core.results import SAME_MOMENT, Run, SourceFile
from commbench.importers.traces.runs import file_name
from commbench.store.formats import NewerError, UnreadableError
from commbench.store.parquet import read_runs, table_of, write_table

# A file takes longer to write and read than a log's rows do, so a large import shares files.
MAX_SINGLE_FILES, BATCH_ROWS, _BATCH = 256, 100_000, "imports"
_PATTERNS = ("import-*.parquet", f"{_BATCH}-*.parquet", "profile-trace-*.parquet")
# Two logs with so many equal times are one.
LEAST_EQUAL_TIMES = 3


@dataclass
class FreshRun:
    """A run as it is read now."""

    run: Run
    # Its files, and what they were before they grew. Empty if a part could not be read.
    files: frozenset[SourceFile]
    written_at: datetime


class ImportFolder:
    def __init__(self, folder: Path) -> None:
        self._folder, self._newer = folder, dict[Path, str]()
        self._earlier: list[Run] = []
        for path in sorted(path for pattern in _PATTERNS for path in folder.glob(pattern)):
            try:
                self._earlier += read_runs(path)
            except NewerError as error:
                self._newer[path] = str(error)
            except UnreadableError:
                continue
        self._by_name = group_by(self._earlier, lambda run: run.log)
        self._failed = [run for run in self._earlier if run.outcome == "failed"]

    def earlier_sizes(self, name: str) -> set[int]:
        """A log that was cut off may have been renamed once it was finished."""
        runs = (*self._by_name.get(name, ()), *self._failed)
        return {file.size_bytes for run in runs for file in run.source_files or ()}

    def store(
        self, readings: Sequence[FreshRun], label: str | None, note: Callable[[str], None]
    ) -> tuple[list[Run], int, int]:
        """The runs, how many of them were there already, and how many results they replace."""
        successors = _Successors(readings)
        by_successor: dict[str, list[Run]] = defaultdict(list)
        for old in self._earlier:
            for run_id in successors.of(old):
                by_successor[run_id].append(old)
        runs: dict[str, Run] = {}
        kept: set[Run] = set()
        for run, files in ((one.run, one.files) for one in readings if one.run.run_id not in runs):
            earlier = sorted(by_successor[run.run_id], key=lambda old: old.run_id != run.run_id)
            run = _continuing(run, earlier) if earlier else replace(run, label=label)
            if earlier and _adds_nothing(run, files, earlier[0]):
                kept.add(run := earlier[0])
            runs[run.run_id] = run
        outdated = {old for own in by_successor.values() for old in own} - kept
        for old in (one for one in outdated if one.run_id not in runs and one.source_files):
            note(f"{old.run_id} is replaced, because {old.log or 'its job'} now reads differently.")
        # The new results are complete before an old one goes.
        fresh = [run for run in runs.values() if run not in kept]
        written = {run.run_id: run for run in self._write(fresh)}
        self._remove(outdated, {run.path for run in written.values()})
        return list((runs | written).values()), len(kept), len(outdated)

    def _write(self, runs: Sequence[Run]) -> Iterator[Run]:
        of_logs = [run for run in runs if not _is_job(run)]
        shared = of_logs if len(of_logs) > MAX_SINGLE_FILES else []
        batches = {
            file_name(run) if _is_job(run) else f"import-{run.run_id}.parquet": [run]
            for run in runs
            if not shared or _is_job(run)
        }
        ends = accumulate(len(run.results) * len(run.ranks) for run in shared)
        for own in group_by(
            zip(ends, shared, strict=True), lambda one: one[0] // BATCH_ROWS
        ).values():
            name = hashlib.sha256("".join(run.run_id for _, run in own).encode()).hexdigest()[:12]
            batches[f"{_BATCH}-{name}.parquet"] = [run for _, run in own]
        for path in (self._folder / name for name in batches):
            if path in self._newer:
                raise UsageError(f"Cannot replace {path}: {self._newer[path]}.")
        for name, batch in batches.items():
            write_table(table_of(*batch), self._folder / name, replaces=True)
            yield from (replace(run, path=self._folder / name) for run in batch)

    def _remove(self, outdated: set[Run], overwritten: set[Path | None]) -> None:
        for path, runs in group_by(self._earlier, lambda run: run.path).items():
            if path and path not in overwritten and not outdated.isdisjoint(runs):
                if rest := [run for run in runs if run not in outdated]:
                    write_table(table_of(*rest), path, replaces=True)
                else:
                    with contextlib.suppress(FileNotFoundError):
                        path.unlink()


class _Successors:
    """Finds the new runs that take an earlier one's place. It stays unless they cover all of it."""

    def __init__(self, readings: Sequence[FreshRun]) -> None:
        self._by_content = group_by(readings, lambda one: _content_id(one.run))
        self._by_name = group_by((one for one in readings if one.files), lambda one: one.run.log)
        self._jobs = [one.run for one in readings if _is_job(one.run)]
        self._by_file: dict[SourceFile, list[Run]] = defaultdict(list)
        for one in readings:
            for file in one.files:
                self._by_file[file].append(one.run)

    def of(self, old: Run) -> set[str]:
        if same := self._by_content.get(_content_id(old)):
            return {one.run.run_id for one in same}
        # A result from before format 9 does not name its files.
        if old.source_files:
            found = [self._by_file.get(file, []) for file in old.source_files]
        elif _is_job(old):
            found = list(self._with_same_steps(old))
        else:
            found = [[one.run for one in self._by_name.get(old.log, ()) if _is_like(old, one)]]
        return {run.run_id for runs in found for run in runs} if all(found) else set()

    def _with_same_steps(self, old: Run) -> Iterator[list[Run]]:
        """For each of its ranks. A trace has nanoseconds, so equal steps are of one trace."""
        for own in _first_steps(old):
            yield [run for run in self._jobs if own in _first_steps(run)]


def _is_job(run: Run) -> bool:
    return bool(run.results[0].case.scope)


def _content_id(run: Run) -> str:
    """The ids of one log differ in their last part if it was imported with different flags."""
    return run.run_id if _is_job(run) else run.run_id.rpartition("-")[0]


def _first_steps(run: Run) -> list[tuple[int, float, float]]:
    samples = run.results[0].samples
    firsts = (samples[name][:, 0].tolist() for name in ("time_s", "comm_s"))
    return list(zip((rank.rank for rank in run.ranks), *firsts, strict=True))


def _is_like(old: Run, new: FreshRun) -> bool:
    """For logs of one name. An earlier release may have misread the times, or the hosts."""
    before, now = ({one.facts.reported_s for one in run.results} - {None} for run in (old, new.run))
    if old.hosts and new.run.hosts and old.hosts != new.run.hosts:
        return False
    is_same_file = bool(old.hosts) and abs(old.started_at - new.written_at) < SAME_MOMENT
    return is_same_file or len(before & now) >= max(len(before) / 2, LEAST_EQUAL_TIMES)


def _continuing(run: Run, earlier: Sequence[Run]) -> Run:
    """Keeps the label. A copy of a file does not change a run's name or its date either."""
    old = earlier[0]
    run = replace(run, label=next((one.label for one in earlier if one.label), None))
    if old.run_id != run.run_id:
        return run
    return replace(run, log=old.log, started_at=old.started_at if run.undated else run.started_at)


def _adds_nothing(run: Run, files: frozenset[SourceFile], old: Run) -> bool:
    lacks_hosts_flag = len(old.hosts) == len(old.ranks) == 2 and not run.hosts
    if lacks_hosts_flag and _content_id(run) == _content_id(old):
        return True
    if old.source_files and files.isdisjoint(old.source_files):
        # It may be the same test, saved another way.
        run = replace(run, source_files=old.source_files)
    return bool(table_of(run).equals(table_of(old)))
