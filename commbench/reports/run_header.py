"""The lines that describe a run: where it ran, and what went wrong."""

from collections import Counter
from collections.abc import Sequence

from commbench.core.results import Result, Run
from commbench.core.variables import env_name
from commbench.diagnosis.nccl_setup import setup_line
from commbench.jobs.hangs.record import Snapshot
from commbench.jobs.record import Job
from commbench.text.wording import capitalized, counted, few, joined


def run_header(run: Run) -> list[str]:
    if run.is_imported:
        return _imported_header(run)
    world, launches = run.world, run.sampling.launches
    title, where, device, *more = _header(run, world.pin, world.threads, world.launcher)
    return [
        joined(title, run.suite and f"suite {run.suite}"),
        where,
        joined(device, launches > 1 and f"{launches} launches"),
        *more,
        *([f"With {env_name(run.env)}"] if run.env else []),
    ]


def job_header(job: Job) -> list[str]:
    return _header(job, bool(job.pin), job.threads) if job.threads else _imported_header(job)


def snapshot_header(snapshot: Snapshot) -> list[str]:
    size, hosts, stalled_s = snapshot.world.world_size, snapshot.hosts, snapshot.stalled_s
    origin = (
        f"imported from {snapshot.log}"
        if snapshot.log
        else f"{snapshot.started_at:%Y-%m-%d %H:%M} UTC"
    )
    where = joined(
        size and counted(size, "rank"),
        hosts and f"{counted(len(hosts), 'host')} ({few(hosts)})",
        f"backend {snapshot.world.backend}",
        stalled_s and f"no progress for {stalled_s:.0f} s",
    )
    return [
        joined(_title(snapshot), origin),
        capitalized(where),
        *filter(None, [setup_line(snapshot)]),
    ]


def _imported_header(run: Result) -> list[str]:
    versions = (f"{name} {version}" for name, version in run.ranks[0].versions.items())
    return [
        f"{_title(run)}, imported from {run.log}",
        joined(_where(run), f"backend {run.world.backend}", *versions),
        _detailed(f"Device {run.world.device}", [rank.device_model for rank in run.ranks]),
        *filter(None, [setup_line(run)]),
    ]


def _header(run: Result, pin: bool, threads: int, launcher: str | None = None) -> list[str]:
    ranks, world = run.ranks, run.world
    interfaces = few(rank.interface or f"chosen by {world.backend.upper()}" for rank in ranks)
    software = (
        launcher not in (None, "env") and f"started by {launcher}",
        _detailed(f"backend {world.backend}", [one.versions.get(world.backend) for one in ranks]),
        f"interface {interfaces}",
        f"torch {few(rank.versions.get('torch', 'unknown') for rank in ranks)}",
    )
    device = _detailed(f"Device {world.device}", [rank.device_name for rank in ranks])
    placement = _placement(run) if pin else "not pinned"
    return [
        joined(_title(run), f"{run.started_at:%Y-%m-%d %H:%M} UTC"),
        joined(_where(run), *software),
        joined(device, f"{counted(threads, 'thread')} per rank", placement),
        *filter(None, [setup_line(run)]),
    ]


def _title(run: Result) -> str:
    return f'Run {run.run_id} "{run.label}"' if run.label else f"Run {run.run_id}"


def _where(run: Result) -> str:
    hosts = _detailed(counted(len(run.hosts), "host"), run.hosts) if run.hosts else "unnamed hosts"
    some = "" if len(run.ranks) == run.world.world_size else f"{len(run.ranks)} of "
    return f"{some}{counted(run.world.world_size, 'rank')} on {hosts}"


def _detailed(text: str, details: Sequence[str | None]) -> str:
    return f"{text} ({few(filter(None, details))})" if any(details) else text


def _placement(run: Result) -> str:
    shares = [rank.cores or () for rank in run.ranks]
    policy = few([rank.scheduler or "unknown policy" for rank in run.ranks])
    taken = {(rank.host, core) for rank in run.ranks for core in rank.cores or ()}
    if len(taken) < sum(map(len, shares)):
        return f"cores shared, {policy}"
    if all(len(share) == 1 for share in shares):
        return f"pinned to cores {few([str(share[0]) for share in shares], 8)}, {policy}"
    return f"pinned to {few([str(len(share)) for share in shares])} cores each, {policy}"


def run_problems(run: Run) -> list[str]:
    """What a reader must not miss: wrong, failed and missing cases."""
    counts = Counter(status for _, status in {(one.case, one.status) for one in run.results})
    problems = []
    if counts["wrong"]:
        problems.append(f"{counted(counts['wrong'], 'case')} gave a WRONG result.")
    if counts["failed"]:
        noun = "test" if run.is_imported else "case"
        problems.append(f"{counted(counts['failed'], noun)} failed.")
    if counts["skipped"]:
        skipped = f"{counted(counts['skipped'], 'case')} skipped."
        problems.append("Some lines were skipped." if run.is_imported else skipped)
    if run.outcome != "complete" and not run.is_imported:
        ending = {
            "failed": "failed",
            "interrupted": "was interrupted",
            "unfinished": "is still running or was killed,",
        }[run.outcome]
        finished = len(run.finished_cases - {one.case for one in run.results if one.predicted_only})
        count = f"{finished} of {counted(run.planned_cases, 'case')}"
        if any(one.case.picks_cases for one in run.results):
            count = counted(finished, "case")
        if run.sampling.launches > 1 and run.results:
            count = f"reaching launch {run.results[-1].launch + 1} of {run.sampling.launches}"
        problems.append(f"It {ending} after {count}.")
        if partial := len({one.case for one in run.results if one.partial}):
            problems.append(
                f"The rounds so far are kept for {counted(partial, 'case')}, unchecked."
            )
        # A case that failed shows the reason itself.
        if run.outcome_reason and not counts["failed"]:
            problems.append(run.outcome_reason)
    return [f"{run.log or f'Run {run.run_id}'}: {' '.join(problems)}"] if problems else []
