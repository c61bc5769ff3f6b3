"""Jobs that hung or failed. `jobs/hangs/` finds the cause, and gives the remedy that fits it."""

from commbench.diagnosis.evidence import Evidence
from commbench.diagnosis.kind import Finding, Findings, Kind
from commbench.diagnosis.known_errors import first_errors
from commbench.jobs.hangs.explanation import explain
from commbench.jobs.hangs.record import Snapshot

STUCK_RANK = Kind("stuck-rank", "Ranks that stopped or failed", 2, "", explains_failure=True)
COLLECTIVE_MISMATCH = Kind(
    "collective-mismatch", "Ranks that disagree", 3, "", explains_failure=True
)
HANG = Kind("hang", "Hangs with no rank known to be at fault", 4, "")
CANCELLED = Kind("cancelled", "Jobs that Slurm ended", 5, "", fault=False, explains_failure=True)
_KINDS = {kind.name: kind for kind in (STUCK_RANK, COLLECTIVE_MISMATCH, HANG, CANCELLED)}


@STUCK_RANK.in_cluster
def _hangs(evidence: Evidence) -> Findings:
    """One analysis gives all these kinds."""
    has_several = len(evidence.snapshots) > 1
    return filter(None, (_hang_in(one, has_several) for one in evidence.snapshots))


def _hang_in(snapshot: Snapshot, names_job: bool) -> Finding | None:
    """The ranks' errors and timeouts follow from an error of NCCL's, if there is one."""
    if first_errors(snapshot) or not (cause := explain(snapshot)):
        return None
    hosts = cause.hosts or filter(None, map(snapshot.host_of.get, cause.ranks))
    date = "" if snapshot.undated else f", of {snapshot.started_at:%Y-%m-%d %H:%M} UTC"
    text = f"In {snapshot.name}{date}: {cause.text}" if names_job else cause.text
    return _KINDS[cause.kind].finding(
        text, snapshot, hosts=hosts, ranks=cause.ranks, remedy=cause.remedy
    )
