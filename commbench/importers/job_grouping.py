"""Decides which dumps and logs are of one job."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from commbench.core.grouping import group_by
from commbench.importers.importer import FreshResult
from commbench.importers.job_files import Dump, JobLog, LoggedProcess
from commbench.jobs.hangs.record import DEFAULT_GROUP

# NCCL's default, for dumps that do not state theirs.
TIMEOUT_S = 600.0


@dataclass(eq=False)
class JobFiles:
    dumps: list[Dump] = field(default_factory=list)
    logs: list[JobLog] = field(default_factory=list)

    @property
    def dumped_size(self) -> int:
        return max(map(_size, self.dumps), default=0)

    def logged_ranks(self) -> dict[int, LoggedProcess]:
        """Those of the largest communicator, unless something shows that the job is larger."""
        places = {place for log in self.logs for place in log.places}
        size = self.dumped_size or max((size for size, *_ in places), default=0)
        largest = [(rank, process) for count, rank, process in places if count == size]
        processes = {process for *_, process in places}
        highest = max((rank for log in self.logs for rank in log.ranks), default=0)
        is_whole = len(dict(largest)) == len(largest) and max(len(processes), highest + 1) <= size
        return dict(largest) if is_whole else {}

    @property
    def size(self) -> int:
        """0 if it is unknown."""
        sizes = (size for log in self.logs for size, *_ in log.places)
        return self.dumped_size or (max(sizes) if self.logged_ranks() else 0)


def _size(dump: Dump) -> int:
    group = dump.recorded.groups.get(DEFAULT_GROUP)
    return (group and group.size) or 0


def debug_files_of(runs: Sequence[FreshResult], logs: Sequence[JobLog]) -> list[list[JobLog]]:
    """For each of a benchmark's runs, the files that NCCL_DEBUG_FILE gave its processes."""
    found: list[list[JobLog]] = [[] for _ in runs]
    tested = ((process, number) for number, run in enumerate(runs) for process in run.processes)
    by_process, left = group_by(tested if logs else (), lambda two: two[0]), []
    for log in logs:
        numbers = {n for process in log.processes for _, n in by_process.get(process, ())}
        # In containers, the tests of several folders can have the same process ids.
        for number in [n for n in numbers if runs[n].folder == log.path.parent] or numbers:
            found[number].append(log)
        left += [] if numbers or log.ranks else [log]
    # A host's only file beside them belongs with them, whatever its process ids.
    by_host = group_by(left, lambda log: (log.path.parent, *{one.host for one in log.processes}))
    for run, own in ((run, own) for run, own in zip(runs, found, strict=True) if own):
        told = {process.host for log in own for process in log.processes}
        for host in sorted({host for host, _ in run.processes} - told):
            own += only if len(only := by_host.get((own[0].path.parent, host), [])) == 1 else []
    return found


def jobs_among(
    dumps: Sequence[Dump], logs: Sequence[JobLog], note: Callable[[str], None]
) -> list[JobFiles]:
    dumped = [JobFiles(dumps=own) for own in _dump_sets(dumps, note)]
    logged = [JobFiles(logs=own) for own in _log_sets(logs)]
    for job in list(logged):
        fitting = [one for one in dumped if _fit(one, job, len(dumped) == len(logged) == 1)]
        if len(fitting) == 1:
            fitting[0].logs += job.logs
            logged.remove(job)
    return dumped + logged


def _fit(dumped: JobFiles, logged: JobFiles, are_alone: bool) -> bool:
    if timeouts := {
        (t.rank, t.sequence) for log in logged.logs for t in log.timeouts if t.sequence
    }:
        calls = ((one.rank, call) for one in dumped.dumps for call in one.recorded.calls)
        return any((rank, call.sequence) in timeouts for rank, call in calls if call.is_pending)
    return are_alone and logged.size <= (dumped.size or logged.size)


def _dump_sets(dumps: Sequence[Dump], note: Callable[[str], None]) -> list[list[Dump]]:
    """A folder can hold dumps of earlier jobs, and each host can have a folder of its own."""
    unique = {(one.rank, one.file, None if one.recorded.calls else one.path): one for one in dumps}
    sets: list[list[Dump]] = []
    for alike in group_by(
        unique.values(), lambda one: (one.path.parent, _pattern(one.path.name))
    ).values():
        if len(parts := list(_by_attempt(alike))) > 1:
            note(
                f"The dumps in {alike[0].path.parent} are of {len(parts)} jobs, by their times and "
                f"sizes."
            )
        for part in parts:
            if same := next((one for one in sets if _are_of_one_job(one, part)), None):
                same += part
            else:
                sets.append(part)
    return sets


def _by_attempt(dumps: Sequence[Dump]) -> Iterator[list[Dump]]:
    """All ranks of a hung job make their last call within one timeout."""
    parts: list[list[Dump]] = []
    for dump in sorted(dumps, key=lambda one: -(one.recorded.last_call_at or 0)):
        for part in parts:
            if _size(dump) in (0, _size(part[0]) or _size(dump)) and _are_near(part[0], dump):
                part.append(dump)
                break
        else:
            parts.append([dump])
    yield from parts


def _are_near(one: Dump, other: Dump) -> bool:
    times = one.recorded.last_call_at, other.recorded.last_call_at
    timeout_s = max(one.recorded.timeout_s, other.recorded.timeout_s) or TIMEOUT_S
    return not (times[0] and times[1]) or abs(times[0] - times[1]) <= timeout_s + 5


def _are_of_one_job(these: Sequence[Dump], those: Sequence[Dump]) -> bool:
    sizes = {_size(these[0]), _size(those[0])} - {0}
    are_apart = {one.rank for one in these}.isdisjoint(one.rank for one in those)
    return len(sizes) < 2 and _are_near(these[0], those[0]) and are_apart


def _pattern(name: str) -> str:
    return re.sub("[0-9]+", "0", name)


@dataclass
class _LogSet:
    logs: list[JobLog] = field(default_factory=list)
    links: set[object] = field(default_factory=set)
    parts: set[object] = field(default_factory=set)


def _log_sets(logs: Iterable[JobLog]) -> list[list[JobLog]]:
    sets: list[_LogSet] = []
    for log in {one.file: one for one in logs}.values():
        # Two files of one job can share these, as its output and its errors do.
        stem = log.path.with_suffix("") if log.path.suffix in (".out", ".err") else log.path
        links: set[object] = {stem, *log.communicators}
        # A job's files, one for each host or rank, never share these.
        gpus = {(line.host, line.device) for line in log.lines if line.device is not None}
        parts: set[object] = {*log.ranks} or {*gpus}
        for one in sets:
            if one.links & links or (
                one.parts.isdisjoint(parts) and _are_siblings(one.logs[0], log)
            ):
                break
        else:
            sets.append(one := _LogSet())
        one.logs.append(log)
        one.links |= links
        one.parts |= parts
    return _with_debug_files([one.logs for one in sets])


def _with_debug_files(sets: list[list[JobLog]]) -> list[list[JobLog]]:
    """With NCCL_DEBUG_FILE, a job's output has none of NCCL's lines. Only the folder joins them."""
    joined = []
    for own in group_by(sets, lambda logs: logs[0].path.parent).values():
        kinds = {(any(log.ranks for log in one), any(log.processes for log in one)) for one in own}
        is_one_job = len(own) == 2 and kinds == {(True, False), (False, True)}
        joined += [own[0] + own[1]] if is_one_job else own
    return joined


def _are_siblings(one: JobLog, other: JobLog) -> bool:
    if one.timed_out_at and other.timed_out_at:
        return abs(one.timed_out_at - other.timed_out_at) <= one.timeout_s
    if one.ranks and other.ranks:
        return _anonymous_path(one) == _anonymous_path(other)
    # As NCCL_DEBUG_FILE writes them.
    are_single = len(one.processes) == len(other.processes) == 1 and not (one.ranks or other.ranks)
    has_ids = one.communicators and other.communicators
    is_named = all(min(log.processes).pid in log.path.name for log in (one, other) if log.processes)
    return are_single and is_named and not has_ids and one.path.parent == other.path.parent


def _anonymous_path(log: JobLog) -> str:
    path = str(log.path)
    for host in {process.host for process in log.processes}:
        path = path.replace(host, "")
    return _pattern(path)
