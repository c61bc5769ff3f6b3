"""Joins dumps and logs into a snapshot of their job, or adds NCCL's lines to a test's run."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from commbench.core.device import CPU, GPU
from commbench.core.nccl_debug import distinct
from commbench.core.results import IMPORTED, RankInfo
from commbench.core.world import WorldShape
from commbench.importers.importer import FreshResult
from commbench.importers.job_files import Dump, JobFile, JobLog
from commbench.importers.job_grouping import JobFiles, debug_files_of, jobs_among
from commbench.importers.logged import Hints, with_debug_lines
from commbench.importers.watchdog_states import watchdog_states
from commbench.jobs.hangs.record import RankState, RecentCall, Snapshot
from commbench.jobs.record import TracedGroup
from commbench.text.wording import counted, encodable, few, listed

Record = FreshResult | Dump | JobLog


def joined_files(
    records: Sequence[Record], hints: Hints, note: Callable[[str], None]
) -> Iterator[FreshResult]:
    runs = [one for one in records if isinstance(one, FreshResult)]
    logs = [one for one in records if isinstance(one, JobLog)]
    added = debug_files_of(runs, logs)
    for run, own in zip(runs, added, strict=True):
        yield _with_files(run, own) if own else run
    used = {log for own in added for log in own}
    logs = [log for log in logs if log not in used]
    for job in jobs_among([one for one in records if isinstance(one, Dump)], logs, note):
        files: list[JobFile] = [*job.dumps, *job.logs]
        versions = frozenset(version for one in files for version in one.versions)
        yield FreshResult(_snapshot(job, files, hints), versions, files[0].written_at)


def _with_files(run: FreshResult, logs: Sequence[JobLog]) -> FreshResult:
    ranks = with_debug_lines(run.result.ranks, [line for log in logs for line in log.lines])
    files = run.files and run.files.union(*(log.versions for log in logs))
    return replace(run, result=replace(run.result, ranks=ranks), files=files)


def _snapshot(job: JobFiles, files: Sequence[JobFile], hints: Hints) -> Snapshot:
    hosts = {rank: host for log in job.logs for rank, host in log.ranks.items()}
    hosts |= {rank: process.host for rank, process in job.logged_ranks().items()}
    seen = {*hosts, *(dump.rank for dump in job.dumps)}.union(*(log.timed_out for log in job.logs))
    size = job.size or hints.ranks or 0
    size = size if size > max(seen, default=0) else 0
    states, groups = _states(job, seen, size)
    lines = (line for log in job.logs for line in log.lines)
    backends = {dump.recorded.backend for dump in job.dumps} - {None}
    is_gloo = backends == {"gloo"} or any("gloo/" in (one.error or "") for one in states)
    versions = {
        dump.rank: {"nccl": dump.recorded.version} for dump in job.dumps if dump.recorded.version
    }
    dated = max((dump.recorded.last_call_at or 0 for dump in job.dumps), default=0)
    digests = sorted(
        {
            *(f"{one.rank} {one.file.digest}" for one in job.dumps),
            *(one.file.digest for one in job.logs),
        }
    )
    return Snapshot(
        run_id=f"job-{hashlib.sha256(str(digests).encode()).hexdigest()[:12]}",
        started_at=datetime.fromtimestamp(dated, UTC) if dated else files[0].written_at,
        undated=not dated,
        label=None,
        command="",
        world=WorldShape(*(("gloo", CPU) if is_gloo else ("nccl", GPU)), size),
        ranks=tuple(
            RankInfo(rank, hosts.get(rank, ""), "", None, None, None, versions.get(rank, {}), {})
            for rank in sorted(seen)
        ),
        source=IMPORTED,
        log=_name(job),
        source_files=tuple(one.file for one in files),
        evidence="dumps" if job.dumps else "log",
        states=tuple(sorted(states, key=lambda one: one.rank)),
        groups=tuple(groups.values()),
        ended_by=next((log.ended_by for log in job.logs if log.ended_by), None),
        lines=distinct(
            line if line.host or line.rank is None else replace(line, host=hosts.get(line.rank, ""))
            for line in lines
        ),
    )


def _states(
    job: JobFiles, seen: set[int], size: int
) -> tuple[list[RankState], dict[str, TracedGroup]]:
    dumped = {name: group for dump in job.dumps for name, group in dump.recorded.groups.items()}
    timeouts = [one for log in job.logs for one in log.timeouts]
    logged, groups = watchdog_states(timeouts, seen, size, dumped)
    states = {one.rank: one for one in logged}
    states |= {dump.rank: RankState(dump.rank, calls=dump.recorded.calls) for dump in job.dumps}
    for rank in (rank for log in job.logs for rank in log.timed_out):
        if not (rank in states and (states[rank].has_all_groups or states[rank].pending)):
            states[rank] = RankState(rank, calls=(RecentCall(None),), has_all_groups=False)
    for failure in (one for log in job.logs for one in log.failures.values()):
        known = states.get(failure.rank, RankState(failure.rank, has_all_groups=False))
        states[failure.rank] = replace(
            failure, calls=known.calls, has_all_groups=known.has_all_groups
        )
    return list(states.values()), groups


def _name(job: JobFiles) -> str:
    folder = job.dumps and job.dumps[0].path.parent.name
    dumps = (
        [counted(len(job.dumps), "dump") + (f" in {folder}" if folder else "")] if job.dumps else []
    )
    logs = [few((one.path.name for one in job.logs), 2)] if job.logs else []
    return encodable(listed(dumps + logs))
