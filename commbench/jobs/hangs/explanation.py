"""Finds the ranks that are at fault in a snapshot, and says why."""

from commbench.core.caching import derived
from commbench.jobs.hangs import disagreements, reported, scheduler, stopped, undecided
from commbench.jobs.hangs.cause import HangCause
from commbench.jobs.hangs.record import Snapshot

# The first that applies counts, because what the later ones find can follow from it.
_RULES = (
    scheduler.ended_by_slurm,
    disagreements.aborted_by_gloo,
    reported.reported_mismatch,
    stopped.failed_first,
    disagreements.mismatched_call,
    disagreements.exited_early,
    stopped.stopped_on_host,
    stopped.stopped_on_device,
    stopped.behind_after_gloos_timeout,
    reported.reported_absence,
    stopped.left_no_record,
    undecided.unseen_ranks,
    undecided.all_entered,
    disagreements.deadlock,
    undecided.unexplained,
)


@derived
def explain(snapshot: Snapshot) -> HangCause | None:
    """None if nothing shows that the job hung or failed."""
    return next(filter(None, (rule(snapshot) for rule in _RULES)), None)
