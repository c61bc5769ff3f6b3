"""The lines that describe a run: where it ran, and what went wrong."""

from __future__ import annotations

from collections import Counter

from commbench.core.results import Run
from commbench.core.text import counted, few
from commbench.core.variables import env_name


def _imported_header(run: Run, label: str) -> list[str]:
    hosts = (
        f"{counted(len(run.hosts), 'host')} ({few(run.hosts)})" if run.hosts else "unnamed hosts"
    )
    versions = "".join(f", {name} {version}" for name, version in run.ranks[0].versions.items())
    models = few([rank.device_model for rank in run.ranks if rank.device_model])
    return [
        f"Run {run.run_id}{label}, imported from {run.log}",
        f"{counted(len(run.ranks), 'rank')} on {hosts}, backend {run.world.backend}{versions}",
        f"Device {run.world.device}" + f" ({models})" * bool(models),
    ]


def run_header(run: Run) -> list[str]:
    ranks, hosts, backend = run.ranks, run.hosts, run.world.backend
    label = f' "{run.label}"' if run.label else ""
    if run.is_imported:
        return _imported_header(run, label)
    interfaces = few([rank.interface or f"left to {backend.upper()}" for rank in ranks])
    library = few([rank.versions.get(backend, "") for rank in ranks])
    suite = f", suite {run.suite}" if run.suite else ""
    launcher = (
        f"started by {run.world.launcher}, " if run.world.launcher not in (None, "env") else ""
    )
    return [
        f"Run {run.run_id}{label}, {run.started_at:%Y-%m-%d %H:%M} UTC{suite}",
        f"{counted(len(ranks), 'rank')} on {counted(len(hosts), 'host')} ({few(hosts)}), {launcher}"
        f"backend {backend}{f' ({library})' if library else ''}, interface {interfaces}, "
        f"torch {few([rank.versions.get('torch', 'unknown') for rank in ranks])}",
        f"Device {run.world.device} ({few([rank.device_name for rank in ranks])}), "
        f"{counted(run.world.threads, 'thread')} a rank, {_placement(run)}"
        + f", {run.sampling.launches} launches"
        * (run.sampling.launches > 1),
        *([f"With {env_name(run.env)}"] if run.env else []),
    ]


def _placement(run: Run) -> str:
    if not run.world.pin:
        return "not pinned"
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
        problems.append("Some lines were left out." if run.is_imported else skipped)
    if run.outcome != "complete" and not run.is_imported:
        ending = {
            "failed": "failed",
            "interrupted": "was interrupted",
            "unfinished": "is still going or was killed,",
        }[run.outcome]
        finished = len(run.finished_cases - {one.case for one in run.results if one.predicted_only})
        count = f"{finished} of {counted(run.planned_cases, 'case')}"
        if any(one.case.picks_cases for one in run.results):
            count = counted(finished, "case")
        if run.sampling.launches > 1 and run.results:
            count = f"reaching launch {run.results[-1].launch + 1} of {run.sampling.launches}"
        problems.append(f"It {ending} after {count}.")
        # A case that failed shows the reason itself.
        if run.outcome_reason and not counts["failed"]:
            problems.append(run.outcome_reason)
    return [f"{run.log or f'Run {run.run_id}'}: {' '.join(problems)}"] if problems else []
