"""Experts that get unequal shares of the tokens."""

from commbench.diagnosis.kind import Change, Changes, Kind
from commbench.jobs.call_totals import call_totals_by_purpose
from commbench.jobs.record import Job
from commbench.jobs.roles import call_roles
from commbench.jobs.selection import select
from commbench.jobs.simulation.model import Edit
from commbench.jobs.simulation.savings import stages
from commbench.jobs.step_times import step_times
from commbench.jobs.totals import Imbalance
from commbench.text.numbers import percent

EXPERT_IMBALANCE = Kind(
    "expert-imbalance",
    "Uneven experts",
    76,
    "Add a load-balancing loss or a capacity limit, or spread the busy experts over the ranks.",
    fault=False,
)
NOTABLE_IMBALANCE = 1.15


def expert_load(job: Job) -> Imbalance | None:
    """Of the most costly all-to-all of experts, if that is uneven.

    One with no role counts if the rank that gets most data also computes most.
    """
    slowest = job.ranks[int(step_times(job)["compute_s"].sum(axis=1).argmax())].rank
    for total in call_totals_by_purpose(job):
        found, role = total.imbalance, total.purpose.role
        if found and (role == "ep" or (not role and job.has_all_ranks and found.rank == slowest)):
            return found if found.ratio > NOTABLE_IMBALANCE else None
    return None


@EXPERT_IMBALANCE.in_jobs
def _busy_experts(job: Job) -> Changes:
    if load := expert_load(job):
        evidence = (
            f"{percent(load.share)} of the tokens go to the experts of one rank, mostly rank "
            f"{load.rank}. That is {load.ratio:.1f} times the mean."
        )
        exchanges = select(
            job, lambda one: one.sent_splits and call_roles(job)[one] in ("ep", None)
        )
        transfers = dict.fromkeys(exchanges.calls, 1 / load.ratio)
        # One rank's trace shows the routing, but not what the others compute.
        edit = Edit(transfers=transfers, balanced=stages(job)) if job.has_all_ranks else None
        yield Change(evidence, edit, ranks=(load.rank,), changes_numerics=True)
