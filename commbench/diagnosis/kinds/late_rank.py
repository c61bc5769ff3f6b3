"""A rank that the others wait for, in a benchmark or in a user's job."""

import statistics

from commbench.analysis.summary import summarize_run
from commbench.core.grouping import group_by
from commbench.core.results import Run
from commbench.diagnosis.kind import Change, Changes, Findings, Kind
from commbench.diagnosis.kinds.experts import expert_load
from commbench.jobs.record import Job
from commbench.jobs.simulation.model import step_model
from commbench.jobs.simulation.savings import on_time
from commbench.jobs.straggler import Cause, Straggler, straggler_of
from commbench.text.numbers import format_seconds
from commbench.text.wording import capitalized, counted, few, rank_list

LATE_RANK = Kind("late-rank", "Stragglers", 70, "Look for other work on its cores.")
_REMEDIES: dict[Cause, str] = {
    "host": "Look for other work on its CPU cores, for CPU affinity and NUMA placement that differ "
    "from the other ranks', and for logging that only it does.",
    "data-loader": "Give its DataLoader more workers or faster storage, and balance the samples.",
    "compute": "Check that all ranks get equal work, and its device's clocks and temperature.",
    "device": "Check whether another process uses its GPU.",
    "memory-copies": "Check its batch sizes, its pinned memory and its GPU's PCIe link.",
}


@LATE_RANK.in_runs
def late_ranks(run: Run) -> Findings:
    rows = summarize_run(run)
    late = group_by((row for row in rows if row.late_s), lambda row: row.late_rank)
    for rank in sorted(late):
        late_s = [row.late_s for row in late[rank]]
        own = sum(1 for row in rows if row.time_s and rank in (row.group_ranks or [rank]))
        host = run.ranks[rank].host
        message = (
            f"Rank {rank} on {host} is consistently late in {len(late_s)} of "
            f"{counted(own, 'case')}, by about {format_seconds(statistics.median(late_s))}. Those "
            "times include the wait for it."
        )
        # A single case out of many may be a transient disturbance.
        fault = len(late_s) > 1 or own < 4
        yield LATE_RANK.finding(message, run, hosts=[host], ranks=[rank], fault=fault)


@LATE_RANK.in_jobs
def _straggler(job: Job) -> Changes:
    if not (found := straggler_of(job)):
        return
    load = expert_load(job)
    if found.cause == "compute" and load and load.rank in found.ranks:
        return
    places = [place for place, info in enumerate(job.ranks) if info.rank in found.ranks]
    edit = on_time(job, model, places) if (model := step_model(job)) else None
    remedy = _REMEDIES[found.cause]
    yield Change(
        _message(found, job), edit, ranks=found.ranks, remedy=remedy, is_always_listed=True
    )


def _message(straggler: Straggler, job: Job) -> str:
    hosts = [info.host for info in job.ranks if info.host and info.rank in straggler.ranks]
    who = capitalized(rank_list(straggler.ranks)) + (f" on {few(hosts)}" if hosts else "")
    among = "" if job.has_all_ranks else f" of the {len(job.ranks)} traced ranks"
    is_one, on_cpu = len(straggler.ranks) == 1, job.world.on_cpu
    doing = {
        "host": "in host code outside operators" if on_cpu else "with the GPU waiting for the host",
        "data-loader": "waiting for the data loader",
        "compute": "in compute" if on_cpu else "in slower kernels",
        "device": "with kernels launched that its GPU does not run",
        "memory-copies": "in memory copies",
    }[straggler.cause]
    return (
        f"{who} {'is the straggler' if is_one else 'are the stragglers'}{among}, "
        f"{format_seconds(straggler.late_s)} late. {'It spends' if is_one else 'They spend'} "
        f"{format_seconds(straggler.cause_s)} per step more than the others {doing}."
    )
