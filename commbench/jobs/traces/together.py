"""Whether two ranks' traces are of one run of a job, by their clocks and their collectives."""

import numpy as np

from commbench.core.grouping import group_by
from commbench.jobs.matching import END_TOGETHER
from commbench.jobs.record import Call
from commbench.jobs.traces.rank_trace import RankTrace

# Hosts' clocks may differ by this much. Starting a job again takes longer.
CLOCK_SKEW_S = 2.0
_SHARED_ENDS = (*END_TOGETHER, "alltoall")
# The ranks of one collective end within this fraction of a step, beyond its transfer.
END_SHARE = 0.1
# Where clocks disagree, so many collectives must keep the same offset. They must keep it within
# this time, or within this fraction of the variation between steps, which other runs do not share.
LEAST_CALLS, LOCKSTEP_S, LOCKSTEP_SHARE = 4, 50e-6, 0.2


def doubt(one: RankTrace, other: RankTrace) -> tuple[float, ...] | None:
    """None unless they evidently ran together. The smaller it is, the better the evidence."""
    if one.recording or one.source_file == other.source_file:
        return ()
    mine, theirs = _shared_calls(one, other), _shared_calls(other, one)
    if mine and theirs and mine.keys().isdisjoint(theirs) and _knows_groups(one):
        return None
    matched = [
        (a.step, a.end_s - b.end_s, min(a.time_s, b.time_s))
        for kind, calls in mine.items()
        if len(calls) == len(theirs.get(kind, ()))
        for a, b in zip(calls, theirs[kind], strict=True)
    ]
    steps, offsets_s, transfers_s = np.reshape(matched, (-1, 3)).T
    offset_s = float(np.median(offsets_s)) if matched else 0.0
    errors_s, steps_s = abs(offsets_s - offset_s), one.record.steps_s
    # The ranks of one run cannot drift apart from step to step.
    drift_s = np.ptp([np.median(offsets_s[steps == step]) for step in set(steps)] or [0])
    skew_s, slack_s = (
        abs(one.record.origin_s - other.record.origin_s + offset_s),
        END_SHARE * np.median(steps_s),
    )
    is_one_host = bool(one.host) and one.host == other.host
    # A trace that has lost a call seems to drift too, but its steps do not.
    ends = zip(one.record.windows[:, 1], other.record.windows[:, 1], strict=False)
    step_drift_s = np.ptp([mine_s - theirs_s for mine_s, theirs_s in ends])
    if matched and min(drift_s, step_drift_s) > slack_s + np.median(transfers_s):
        return None
    if matched and _knows_groups(one):
        errors_seen_s = errors_s + skew_s if is_one_host else errors_s
        if np.mean(errors_seen_s > transfers_s + slack_s) > 0.5:
            return None
    error_s = float(np.quantile(errors_s, 0.9)) if matched else np.inf
    if (gap_s := _gap_s(one, other)) > (0 if is_one_host else CLOCK_SKEW_S):
        # A stalled step must not widen the limit on the drift.
        variation_s = np.median(abs(steps_s - np.median(steps_s)))
        is_close = error_s <= max(LOCKSTEP_S, LOCKSTEP_SHARE * steps_s.std())
        is_steady = drift_s <= max(LOCKSTEP_S, LOCKSTEP_SHARE * variation_s)
        if is_one_host or len(matched) < LEAST_CALLS or not (is_close and is_steady):
            return None
    return gap_s > CLOCK_SKEW_S, one.path.parent != other.path.parent, error_s, skew_s


def _gap_s(*traces: RankTrace) -> float:
    """Negative if the traces overlap."""
    spans = np.array([one.record.origin_s + one.record.windows[[0, -1], [0, 1]] for one in traces])
    return float(spans[:, 0].max() - spans[:, 1].min())


def _knows_groups(trace: RankTrace) -> bool:
    """Otherwise, calls that look alike may be those of different groups."""
    return bool(trace.distributed.groups) or any(call.group.size for call in trace.record.calls)


def _shared_calls(trace: RankTrace, other: RankTrace) -> dict[tuple[object, ...], list[Call]]:
    """The collectives in which the other rank should take part too, by their step and kind."""
    size = trace.distributed.world_size
    has_subgroups = any(
        1 < (one.size or np.inf) < (size or 0) for one in trace.distributed.groups.values()
    )

    def is_shared(call: Call) -> bool:
        if call.group.members and call.group.size != size:
            return other.rank in call.group.members
        return call.group.size == size if call.group.size else not has_subgroups

    def kind(call: Call) -> tuple[object, ...]:
        elements = None if call.operation == "alltoall" else call.elements
        return call.step, call.operation, call.dtype, elements

    known = (one for one in trace.record.calls if is_shared(one))
    return group_by((call for call in known if call.operation in _SHARED_ENDS), kind)
