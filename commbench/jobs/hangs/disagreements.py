"""Ranks that made other calls than the rest, or made them in another order."""

from collections.abc import Callable, Collection, Hashable, Sequence

import numpy as np

from commbench.core.grouping import group_by
from commbench.jobs.hangs.cause import HangCause, cause_of, only_waited
from commbench.jobs.hangs.phrases import (
    agreeing,
    at_site,
    group_name,
    in_step,
    meeting_name,
    ranks_on_hosts,
    some_of,
    waiting_for,
    with_article,
)
from commbench.jobs.hangs.record import RankState, RecentCall, Snapshot
from commbench.jobs.hangs.waits import Meeting, meetings
from commbench.jobs.record import UNKNOWN
from commbench.text.wording import capitalized, counted, rank_list

Side = Sequence[RankState]
_SAME_CALLS = "Every rank of a group must make the same calls, in the same order."
_SAME_SIZES = "Pad the tensors to one size and type, or exchange the sizes first."
_SAME_STEPS = (
    "Give all ranks equally many batches, as DistributedSampler does, or use "
    "torch.distributed.algorithms.Join."
)


def _ranks(*sides: Side) -> list[int]:
    return [state.rank for side in sides for state in side]


def _usual_side(sides: Sequence[Side], oddness: Callable[[RankState], float]) -> Side | None:
    """The largest, or else the one that kept to its earlier pattern. None if neither tells."""

    def weight(side: Side) -> tuple[int, float]:
        return len(side), -sum(map(oddness, side))

    first, second, *_ = sorted(sides, key=weight, reverse=True)
    return first if weight(first) > weight(second) else None


def _oddness(state: RankState) -> float:
    return sum(call.is_unusual for call in state.calls)


def _signatures(meeting: Meeting) -> dict[int, Hashable]:
    """What must be equal, as far as it is known of all calls."""
    calls = {rank: one for rank, one in meeting.calls.items() if one.operation != UNKNOWN}
    # NCCL's barrier is an all-reduce, and older releases record it as one.
    if len({call.operation for call in calls.values()}) > 1:
        return {rank: call.operation for rank, call in calls.items()}
    return {rank: (call.elements, call.dtype) for rank, call in calls.items() if call.elements}


def mismatched_call(snapshot: Snapshot) -> HangCause | None:
    found = [one for one in meetings(snapshot) if len(set(_signatures(one).values())) > 1]
    if not (pending := [one for one in found if one.is_pending]):
        return None
    # Once the ranks are out of step, their later calls differ too.
    oldest = max(pending, key=lambda one: len(one.waiting))
    meeting = next(one for one in found if one.group is oldest.group)
    signatures = _signatures(meeting)
    states = map(snapshot.state_of.__getitem__, signatures)
    sides = list(group_by(states, lambda one: signatures[one.rank]).values())
    group = f" of {group_name(meeting.group)}" if meeting.group else ""
    calls = "; ".join(_passed(side, meeting.calls[side[0].rank]) for side in sides[:3])
    detail = f"In call {meeting.call.sequence}{group}, {calls}."
    is_one_call = (
        len(
            {
                (one.operation, _site(snapshot, rank, one))
                for rank, one in meeting.calls.items()
                if rank in signatures
            }
        )
        == 1
    )
    operation = meeting.calls[sides[0][0].rank].operation if is_one_call else None
    has_types = len({meeting.calls[rank].elements for rank in signatures}) == 1
    return _mismatch(
        snapshot, sides, _oddness, operation, detail, "types" if has_types else "sizes"
    )


def _site(snapshot: Snapshot, rank: int, call: RecentCall) -> object:
    return snapshot.state_of[rank].site or call.site


def _passed(side: Side, call: RecentCall) -> str:
    values = f"{call.dtype} value" if call.dtype else "element"
    size = f" of {counted(call.elements, values)}" if call.elements else ""
    site = call.site or (side[0].site if call.is_pending else None)
    return f"{rank_list(_ranks(side))} made {with_article(call.operation)}{size}{at_site(site)}"


def _mismatch(
    snapshot: Snapshot,
    sides: Sequence[Side],
    oddness: Callable[[RankState], float],
    operation: str | None,
    detail: str,
    what: str = "sizes",
) -> HangCause:
    """`operation` is set if all sides are in the same call."""
    usual = _usual_side(sides, oddness)
    odd = [one for side in sides if side is not usual for one in side]
    who, step = rank_list(_ranks(odd)), in_step(odd)
    lead = f"{capitalized(step.strip())}, " if step else ""
    remedy = _SAME_CALLS
    if left := _left_loop(sides):
        sentence, remedy = left, _SAME_STEPS
    elif operation:
        subject = (
            f"{who} passed other {what} than the rest"
            if usual
            else f"the ranks passed different {what}"
        )
        sentence = f"{lead}{subject} to {with_article(operation)}."
        # A log or a dump without stacks cannot tell two calls of one operation apart.
        remedy = _SAME_SIZES if odd[0].stack else f"{_SAME_CALLS} {_SAME_SIZES}"
    elif usual:
        sentence = f"{lead}{who} made a call that {rank_list(_ranks(usual))} did not."
    else:
        sentence = f"{lead}{who} made different calls."
    return cause_of(
        "collective-mismatch", _ranks(odd), capitalized(sentence), detail, remedy=remedy
    )


def _left_loop(sides: Sequence[Side]) -> str | None:
    early, *_, late = sorted(sides, key=lambda side: side[0].loop_depth or 0)
    depths, steps = zip(
        *((side[0].loop_depth, side[0].step or 0) for side in (early, late)), strict=True
    )
    if None in depths or depths[0] == depths[1] or steps[0] >= steps[1]:
        return None
    return (
        f"{rank_list(_ranks(early))} left the loop after step {steps[0]}, while "
        f"{rank_list(_ranks(late))} went on to step {steps[1]}."
    )


def aborted_by_gloo(snapshot: Snapshot) -> HangCause | None:
    """The rank's record of its calls is lost with it, so this compares the stacks."""
    if not (aborted := [one for one in snapshot.states if one.status == "aborted"]):
        return None
    first, ranks = aborted[0], _ranks(aborted)
    detail = (
        f"Gloo aborted {rank_list(ranks)}{at_site(first.site)}, as it does when a rank receives "
        f"more "
        "data than it expects."
    )
    waiting = [one for one in snapshot.states if one.status == "aborted" or only_waited(one)]
    sides = list(group_by(waiting, lambda one: one.site).values())
    if len(sides) > 1:
        # Without a record, a call of the script's own is more likely the extra one than DDP's.
        def oddness(state: RankState) -> float:
            return any(
                call.operation != UNKNOWN and not call.group for call in state.pending
            ) / 2 + any(call.is_unusual for call in state.pending)

        return _mismatch(snapshot, sides, oddness, None, detail)
    operation = first.pending[0].operation if first.pending else UNKNOWN
    sentence = f"the ranks passed different sizes to {with_article(operation)}."
    step = in_step(aborted).strip()
    # The rank that was aborted passed less than another, which does not say which is right.
    return cause_of(
        "collective-mismatch",
        _ranks(waiting) if len(snapshot.states) == 2 else (),
        capitalized(f"{step}, {sentence}" if step else sentence),
        detail,
        remedy=_SAME_SIZES,
    )


def exited_early(snapshot: Snapshot) -> HangCause | None:
    exited = [one for one in snapshot.states if one.status == "exited"]
    awaited = {rank for one in meetings(snapshot) if one.is_pending for rank in one.absent}
    others = [one for one in snapshot.states if one.status != "exited"]
    is_missed = any(one.rank in awaited for one in exited)
    if not (
        exited and (is_missed or any(one.status in ("terminated", "crashed") for one in others))
    ):
        return None
    ranks, step = _ranks(exited), exited[0].step
    is_one_step_more = len(others) < len(exited) and all(
        (one.step or 0) > (step or 0) for one in others
    )
    when = f" after step {step}" if step else in_step(exited)
    sentence = (
        f"{ranks_on_hosts(snapshot, ranks)} exited{when}, while {rank_list(_ranks(others))} went "
        f"on."
    )
    return cause_of(
        "collective-mismatch",
        _ranks(others) if is_one_step_more else ranks,
        sentence,
        waiting_for(snapshot, ranks),
        remedy=f"Read its output for an error. If its data ran out: {_SAME_STEPS}",
    )


def deadlock(snapshot: Snapshot) -> HangCause | None:
    if not (cycle := _cycle(snapshot)):
        return None
    inside = [one for one in meetings(snapshot) if one.waiting & cycle and one.awaited & cycle]
    inside.sort(key=lambda one: len(one.waiting))
    waits = (
        f"{rank_list(one.waiting)} {agreeing(one.waiting, 'waits', 'wait')} for "
        f"{rank_list(one.awaited)} in {meeting_name(one)}"
        for one in inside
    )
    detail = f"{some_of(list(waits), 3)}."
    states = map(snapshot.state_of.__getitem__, sorted(cycle))
    sides = list(group_by(states, lambda one: one.loop_depth).values())
    if len(sides) > 1 and _left_loop(sides):
        return _mismatch(snapshot, sides, lambda one: -(one.loop_depth or 0), None, detail)
    ranks = _out_of_order(snapshot, cycle, inside)
    who = (
        f"{ranks_on_hosts(snapshot, ranks)} skipped a call, or made calls in another order than "
        f"the rest."
    )
    return cause_of(
        "collective-mismatch",
        ranks,
        "The ranks wait for each other." if not ranks or ranks == cycle else who,
        detail,
        remedy=_SAME_CALLS,
    )


def _out_of_order(
    snapshot: Snapshot, cycle: set[int], inside: Sequence[Meeting]
) -> Collection[int]:
    oddness = {rank: _oddness(snapshot.state_of[rank]) for rank in cycle}
    odd = {rank for rank, count in oddness.items() if count > min(oddness.values())}
    if 0 < len(odd) <= len(cycle) / 2:
        return odd
    # The only rank that is missing from a call in which several wait.
    lone = {min(one.awaited) for one in inside if len(one.awaited) == 1 < len(one.waiting)}
    return lone if len(lone) == 1 else cycle if len(cycle) == 2 else ()


def _cycle(snapshot: Snapshot) -> set[int]:
    """Ranks that wait for each other, and for nobody else."""
    # Slow to import.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    waits = [one for one in meetings(snapshot) if one.waiting and one.awaited]
    if not waits:
        return set()
    # The meetings are nodes too, so that the edges do not grow with the square of the ranks.
    first = max(snapshot.state_of) + 1
    edges = [
        (rank, node)
        for node, one in enumerate(waits, first)
        for rank in one.waiting & snapshot.state_of.keys()
    ]
    edges += [(node, rank) for node, one in enumerate(waits, first) for rank in one.awaited]
    sources, targets = np.array(edges).T
    graph = coo_array((np.ones(len(edges)), (sources, targets)), shape=(first + len(waits),) * 2)
    _, labels = connected_components(graph, connection="strong")
    is_inner = labels[sources] == labels[targets]
    closed = set(labels[sources[is_inner]]) - set(labels[sources[~is_inner]])
    return {rank for rank in snapshot.state_of if labels[rank] in closed}
