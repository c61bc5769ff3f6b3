"""Errors in which one rank names another, so that the rank that raised it is not at fault."""

import re
from collections.abc import Iterator

from commbench.core.grouping import group_by
from commbench.core.world import MAX_RANKS
from commbench.jobs.hangs.cause import HangCause, cause_of, only_waited
from commbench.jobs.hangs.phrases import ranks_on_hosts
from commbench.jobs.hangs.record import RankState, Snapshot
from commbench.text.wording import rank_list

_RANK = "([0-9]{1,5})"
_PARAMETERS = re.compile(
    rf"Rank {_RANK} has ([0-9]+) params, while rank {_RANK} has inconsistent ([0-9]+) params"
)
# With TORCH_DISTRIBUTED_DEBUG=DETAIL.
_FINGERPRINT = re.compile(
    rf"Rank {_RANK} is running collective: CollectiveFingerPrint\((.*?)\)(?:,|\.)"
)
_BARRIER = re.compile(r"Ranks? ([0-9, ]{1,400}) failed to pass monitoredBarrier")
_UNIQUE_ID = re.compile(rf"\[{_RANK}\] is setting up NCCL .* from \[0\] .*(?i:timeout|timed out)")


def _claims(state: RankState) -> Iterator[tuple[int, int, bool]]:
    """Two ranks, and whether the error shows that they agree."""
    error = state.error or ""
    if found := _PARAMETERS.search(error):
        # DDP names the first rank that differs.
        yield from ((int(found[1]), rank, True) for rank in range(int(found[3])))
        yield int(found[1]), int(found[3]), False
    elif len(sides := _FINGERPRINT.findall(error)) == 2:
        yield int(sides[0][0]), int(sides[1][0]), False


def reported_mismatch(snapshot: Snapshot) -> HangCause | None:
    """Each rank names one that differs from it, so the odd one is named most often."""
    told = {state: found for state in snapshot.states if (found := list(_claims(state)))}
    if not told:
        return None
    first = min(told, key=lambda one: one.failed_at or 0)
    error = str(first.error).rstrip(".")
    # In another group than the default one, the numbers are not the job's ranks.
    claims = {claim for state, own in told.items() for claim in own if claim[0] == state.rank}
    alike = {(one, other) for one, other, agree in claims if agree}
    apart = {(one, other) for one, other, agree in claims if not agree}
    apart |= {(peer, other) for one, other in apart for each, peer in alike if each == one}
    accusers = group_by(apart, lambda two: two[1])
    most = max(map(len, accusers.values()), default=0)
    named = [rank for rank, pairs in accusers.items() if len(pairs) == most]
    ranks = named if most > 1 else {rank for two in apart for rank in two}
    return cause_of(
        "collective-mismatch",
        ranks,
        f"{ranks_on_hosts(snapshot, ranks)} differs from the rest." if len(ranks) == 1 else "",
        f'Rank {first.rank} reports "{error}".',
        remedy="Every rank must build the same model, and make the same calls in the same order.",
    )


def _awaited(state: RankState) -> Iterator[tuple[int, str]]:
    if found := _BARRIER.search(state.error or ""):
        yield from ((int(one), "monitored_barrier") for one in re.findall(_RANK, found[1]))
    elif (found := _UNIQUE_ID.search(state.error or "")) and int(found[1]) == state.rank:
        yield 0, "the setup of an NCCL communicator"


def reported_absence(snapshot: Snapshot) -> HangCause | None:
    waiting = {one.rank for one in snapshot.states if only_waited(one)}
    found = [(state.rank, *one) for state in snapshot.states for one in _awaited(state)]
    if not (absent := {rank for _, rank, _ in found if rank < MAX_RANKS} - waiting):
        return None
    return cause_of(
        "stuck-rank",
        absent,
        f"{ranks_on_hosts(snapshot, absent)} did not reach {found[0][2]} in time, as "
        f"{rank_list({one[0] for one in found})} reported.",
        remedy="Look at what such a rank did last, such as loading data or saving a checkpoint.",
    )
