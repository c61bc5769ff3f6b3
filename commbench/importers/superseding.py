"""Stores imported results, in place of the results that the same files gave before."""

import contextlib
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from commbench.core.errors import UsageError
from commbench.core.grouping import group_by
from commbench.core.results import SAME_MOMENT, Result, Run, SourceFile, runs_among
from commbench.importers.importer import FreshResult
from commbench.importers.logged import with_debug_lines
from commbench.jobs.hangs.parquet import snapshot_file_name, snapshot_table, write_snapshot
from commbench.jobs.hangs.record import Snapshot
from commbench.jobs.parquet import file_name, job_table, write_job
from commbench.jobs.record import Job
from commbench.jobs.step_times import step_times
from commbench.loading import read_results
from commbench.store.formats import NewerError, UnreadableError
from commbench.store.parquet import table_of, write_runs

# A file takes longer to write and read than a log's rows do, so a large import shares files.
MAX_SINGLE_FILES, BATCH_ROWS, _BATCH = 256, 100_000, "imports"
_PATTERNS = (
    "import-*.parquet",
    f"{_BATCH}-*.parquet",
    "profile-trace-*.parquet",
    "snapshot-job-*.parquet",
)
# Two logs with so many equal times are one.
LEAST_EQUAL_TIMES = 3


class ImportFolder:
    def __init__(self, folder: Path) -> None:
        self._folder, self._newer = folder, dict[Path, str]()
        self._earlier: list[Result] = []
        for path in sorted(path for pattern in _PATTERNS for path in folder.glob(pattern)):
            try:
                self._earlier += read_results(path)
            except NewerError as error:
                self._newer[path] = str(error)
            except UnreadableError:
                continue
        self._by_name = group_by(self._earlier, lambda run: run.log)
        self._failed = [run for run in runs_among(self._earlier) if run.outcome == "failed"]

    def earlier_sizes(self, name: str) -> set[int]:
        """A log that was cut off may have been renamed once it was finished."""
        runs = (*self._by_name.get(name, ()), *self._failed)
        return {file.size_bytes for run in runs for file in run.source_files or ()}

    def store(
        self, readings: Sequence[FreshResult], label: str | None, note: Callable[[str], None]
    ) -> tuple[list[Result], int, int]:
        """The runs, how many of them were there already, and how many results they replace."""
        successors = _Successors(readings)
        by_successor: dict[str, list[Result]] = defaultdict(list)
        for old in self._earlier:
            for run_id in successors.of(old):
                by_successor[run_id].append(old)
        runs: dict[str, Result] = {}
        kept: set[Result] = set()
        for run, files in (
            (one.result, one.files) for one in readings if one.result.run_id not in runs
        ):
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

    def _write(self, results: Sequence[Result]) -> Iterator[Result]:
        runs = runs_among(results)
        batches = {f"import-{run.run_id}.parquet": [run] for run in runs}
        if len(runs) > MAX_SINGLE_FILES:
            batches = dict(_batches(runs))
        jobs = {file_name(job): job for job in results if isinstance(job, Job)}
        snapshots = {snapshot_file_name(one): one for one in results if isinstance(one, Snapshot)}
        for path in (self._folder / name for name in (*batches, *jobs, *snapshots)):
            if path in self._newer:
                raise UsageError(f"Cannot replace {path}: {self._newer[path]}.")
        for name, batch in batches.items():
            write_runs(batch, self._folder / name, replaces=True)
            yield from (replace(run, path=self._folder / name) for run in batch)
        for name, job in jobs.items():
            yield write_job(job, self._folder / name, replaces=True)
        for name, snapshot in snapshots.items():
            yield write_snapshot(snapshot, self._folder / name, replaces=True)

    def _remove(self, outdated: set[Result], overwritten: set[Path | None]) -> None:
        for path, runs in group_by(self._earlier, lambda run: run.path).items():
            if path and path not in overwritten and not outdated.isdisjoint(runs):
                if rest := [run for run in runs_among(runs) if run not in outdated]:
                    write_runs(rest, path, replaces=True)
                else:
                    with contextlib.suppress(FileNotFoundError):
                        path.unlink()


def _batches(runs: Sequence[Run]) -> Iterator[tuple[str, list[Run]]]:
    ends = dict(
        zip(runs, accumulate(len(run.results) * len(run.ranks) for run in runs), strict=True)
    )
    for batch in group_by(runs, lambda run: ends[run] // BATCH_ROWS).values():
        name = hashlib.sha256("".join(run.run_id for run in batch).encode()).hexdigest()[:12]
        yield f"{_BATCH}-{name}.parquet", batch


class _Successors:
    """Finds the new runs that take an earlier one's place. It stays unless they cover all of it."""

    def __init__(self, readings: Sequence[FreshResult]) -> None:
        self._by_content = group_by(readings, lambda one: _content_id(one.result))
        self._by_name = group_by((one for one in readings if one.files), lambda one: one.result.log)
        self._jobs = [one.result for one in readings if isinstance(one.result, Job)]
        self._by_file: dict[SourceFile, list[Result]] = defaultdict(list)
        for one in readings:
            for file in one.files:
                self._by_file[file].append(one.result)

    def of(self, old: Result) -> set[str]:
        if same := self._by_content.get(_content_id(old)):
            return {one.result.run_id for one in same}
        # A result from before format 9 does not name its files.
        if old.source_files:
            found = [self._by_file.get(file, []) for file in old.source_files]
        elif isinstance(old, Job):
            found = list(self._with_same_steps(old))
        else:
            found = [[one.result for one in self._by_name.get(old.log, ()) if _is_like(old, one)]]
        return {run.run_id for runs in found for run in runs} if all(found) else set()

    def _with_same_steps(self, old: Job) -> Iterator[list[Result]]:
        """For each of its ranks. A step's bounds may have moved since an earlier release."""
        for place, info in enumerate(old.ranks):
            yield [
                job
                for job in self._jobs
                if info.rank in job.records and _is_same_trace(old, place, job, info.rank)
            ]


def _is_same_trace(old: Job, place: int, new: Job, rank: int) -> bool:
    """Two runs of a job neither start in one second nor agree within nanoseconds."""
    starts_s = (
        abs(one.origin_s - old.started_at.timestamp() - 0.5) for one in new.records.values()
    )
    if (old.log, old.world.world_size) == (new.log, new.world.world_size) and min(starts_s) <= 0.5:
        return True
    before = step_times(old)["compute_s"][place]
    after = step_times(new)["compute_s"][list(new.records).index(rank)]
    is_equal = abs(before[:, None] - after) < 2e-8
    return bool((is_equal & (after > 0)).any())


def _content_id(run: Result) -> str:
    """The ids of one log differ in their last part if it was imported with different flags."""
    return run.run_id.rpartition("-")[0] if isinstance(run, Run) else run.run_id


def _is_like(old: Result, new: FreshResult) -> bool:
    """For logs of one name. An earlier release may have misread the times, or the hosts."""
    before, now = _reported_times(old), _reported_times(new.result)
    if old.hosts and new.result.hosts and old.hosts != new.result.hosts:
        return False
    is_same_file = bool(old.hosts) and abs(old.started_at - new.written_at) < SAME_MOMENT
    return is_same_file or len(before & now) >= max(len(before) / 2, LEAST_EQUAL_TIMES)


def _reported_times(result: Result) -> set[float]:
    cases = result.results if isinstance(result, Run) else ()
    return {one.facts.reported_s for one in cases if one.facts.reported_s}


def _continuing(run: Result, earlier: Sequence[Result]) -> Result:
    """Keeps the label. A copy of a file does not change a run's name or its date either."""
    old = earlier[0]
    run = replace(run, label=next((one.label for one in earlier if one.label), None))
    if old.run_id != run.run_id:
        return run
    if old.debug_lines and not run.debug_lines:
        # They came from the files of NCCL_DEBUG_FILE.
        run = replace(run, ranks=with_debug_lines(run.ranks, old.debug_lines))
    return replace(run, log=old.log, started_at=old.started_at if run.undated else run.started_at)


def _adds_nothing(run: Result, files: frozenset[SourceFile], old: Result) -> bool:
    lacks_hosts_flag = len(old.hosts) == len(old.ranks) == 2 and not run.hosts
    if lacks_hosts_flag and _content_id(run) == _content_id(old):
        return True
    if old.source_files and files.isdisjoint(old.source_files):
        # It may be the same test, saved another way.
        run = replace(run, source_files=old.source_files)
    if isinstance(run, Job) and isinstance(old, Job):
        return not old.totals and bool(job_table(run).equals(job_table(old)))
    if isinstance(run, Snapshot) and isinstance(old, Snapshot):
        return bool(snapshot_table(run).equals(snapshot_table(old)))
    return isinstance(run, Run) and isinstance(old, Run) and table_of(run).equals(table_of(old))
