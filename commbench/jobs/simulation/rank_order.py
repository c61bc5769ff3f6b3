"""The order of one rank's work: when it launched each call, and where it waited for one."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from commbench.core.results import Floats
from commbench.jobs.intervals import covered_s, union
from commbench.jobs.record import COMPUTE, COPY, GARBAGE, HOST_BUSY, LOADER, QUEUED, Call, Job
from commbench.jobs.waiting import call_spans

# The kinds of a rank's own time. A moment counts for the first kind that covers it.
HOST = "host"
OWN_KINDS = (COMPUTE, GARBAGE, COPY, QUEUED, LOADER, HOST)
# By how much the record of a call can lag: Gloo ends its event only after it has woken the caller.
GLOO_LAG_S, KERNEL_LAG_S = 5e-3, 20e-6
# A shorter pause between a CPU's operators is Python's own work.
LEAST_PAUSE_S = 1e-3


@dataclass(frozen=True, eq=False)
class RankOrder:
    calls: Sequence[Call]
    # For each call.
    starts_s: Floats
    ends_s: Floats
    # The index of the call that it queued behind, or -1.
    queued_behind: np.ndarray
    # The rank's events are numbered in order. These give those of each call and of each step. A
    # call that nothing waited for has -1.
    launches: np.ndarray
    resumptions: np.ndarray
    step_edges: np.ndarray
    # For each event, the time of each kind since the one before, and its step or -1.
    own_s: Floats
    steps: np.ndarray


def rank_order(job: Job, rank: int) -> RankOrder:
    record = job.records[rank]
    kept = [index for index, call in enumerate(record.calls) if call.step < job.steps]
    calls, windows = [record.calls[index] for index in kept], record.windows[: job.steps]
    starts_s, ready_s = np.reshape([(call.start_s, call.ready_s) for call in calls], (-1, 2)).T
    lags_s = np.array([KERNEL_LAG_S if call.kernel else GLOO_LAG_S for call in calls])
    ends_s = np.maximum(call_spans(job)[rank].transfer[kept, 1], starts_s + 1e-9)
    active = union(record.work[COMPUTE], record.work[HOST_BUSY])
    idle_since_s, waited_until_s = _pauses(active, starts_s, ends_s, lags_s)
    if job.world.on_cpu:
        since_s, until_s = _pauses(union(active, gap_s=LEAST_PAUSE_S), starts_s, ends_s, lags_s)
        is_long = ~np.isnan(until_s)
        idle_since_s[is_long], waited_until_s[is_long] = since_s[is_long], until_s[is_long]
    blocks = ~np.isnan(waited_until_s)
    ends_s = np.where(blocks, waited_until_s, ends_s)
    behind = _queued_behind(starts_s, ends_s, ready_s, lags_s)
    launched_s = np.where(behind < 0, starts_s, ready_s)
    blocked = union(np.column_stack([np.maximum(idle_since_s, launched_s), ends_s])[blocks])
    # At one moment, a wait ends before a step does, and a step before the next launch.
    times_s = np.r_[ends_s[blocks] - 1e-10, windows.ravel(), launched_s]
    order = np.argsort(times_s, kind="stable")
    places, resumptions = np.argsort(order), np.full(len(calls), -1)
    resumptions[blocks], step_edges, launches = np.split(
        places, np.cumsum([blocks.sum(), windows.size])
    )
    between = np.column_stack([np.r_[times_s[order[0]], times_s[order[:-1]]], times_s[order]])
    place = np.searchsorted(windows.ravel(), between.mean(axis=1))
    return RankOrder(
        calls,
        starts_s,
        ends_s,
        behind,
        launches,
        resumptions,
        step_edges.reshape(-1, 2),
        _own_times_s(record.work, blocked, between),
        np.where(place % 2, place // 2, -1),
    )


def _pauses(
    active: Floats, starts_s: Floats, ends_s: Floats, lags_s: Floats
) -> tuple[Floats, Floats]:
    """For each call, the pause in the rank's work that its end ended. Without one, that is NaN."""
    pauses = np.r_[-np.inf, active.ravel(), np.inf].reshape(-1, 2)
    since_s, until_s = pauses[np.searchsorted(pauses[:, 0], ends_s) - 1].T
    until_s = np.minimum(until_s, ends_s)
    waited_s = until_s - np.maximum(since_s, starts_s)
    return since_s, np.where(ends_s - until_s < np.minimum(lags_s, waited_s), until_s, np.nan)


def _queued_behind(starts_s: Floats, ends_s: Floats, ready_s: Floats, lags_s: Floats) -> np.ndarray:
    """A call queued if it was ready earlier, and started just when another ended."""
    by_end = np.argsort(ends_s)
    last = by_end[np.searchsorted(ends_s[by_end], starts_s, "right") - 1]
    delays_s = starts_s - ends_s[last]
    return np.where((ready_s < ends_s[last]) & (delays_s >= 0) & (delays_s < 2 * lags_s), last, -1)


def _own_times_s(work: dict[str, Floats], blocked: Floats, between: Floats) -> Floats:
    covered, sums_s = blocked, [covered_s(blocked, between)]
    for kind in OWN_KINDS[:-1]:
        sums_s.append(covered_s(covered := union(covered, work[kind]), between))
    return np.asarray(np.diff([*sums_s, np.diff(between)[:, 0]], axis=0).T.clip(0))
