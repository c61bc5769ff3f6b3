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
_KINDS = {kind.name: kind for kind in (STUCK_RANK, COLLECTIVE_MISMATCH, HANG)}


@STUCK_RANK.in_cluster
def _hangs(evidence: Evidence) -> Findings:
    """One analysis gives all three kinds."""
    return filter(None, map(_hang_in, evidence.snapshots))


def _hang_in(snapshot: Snapshot) -> Finding | None:
    """The ranks' errors and timeouts follow from an error of NCCL's, if there is one."""
    if first_errors(snapshot) or not (cause := explain(snapshot)):
        return None
    hosts = filter(None, map(snapshot.host_of.get, cause.ranks))
    return _KINDS[cause.kind].finding(
        cause.text, snapshot, hosts=hosts, ranks=cause.ranks, remedy=cause.remedy
    )
