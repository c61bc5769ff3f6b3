"""Tells each call's transfer from its wait for other ranks, and from a pipeline's bubble.

The ranks of an all-reduce end together, so the shortest of their calls is nearest to the transfer.
That needs no common clock. In other calls, a rank waits until the last of its peers has started.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from commbench.core.caching import derived
from commbench.core.grouping import group_by
from commbench.core.results import Floats
from commbench.jobs.clocks import CLOCK_ERROR_S, clock_offsets_s
from commbench.jobs.intervals import as_intervals, covered_s, shares_s
from commbench.jobs.matching import (
    END_TOGETHER,
    ROOTED,
    Instance,
    Message,
    instances,
    messages,
    messages_by_time,
)
from commbench.jobs.record import COMPUTE, UNKNOWN, Call, Job
from commbench.jobs.roles import call_roles

# How far aligned clocks may differ at worst, as a fraction of a step.
CLOCK_ERROR_SHARE = 0.1
# Calls end together if their ends differ by less than this fraction of the shortest.
END_SHARE = 0.2


@dataclass(slots=True)
class Split:
    """A call's time: first the bubble, then the rest of the wait, and then the transfer."""

    wait_s: float
    # Earlier than the call's own for some of Gloo's sends and receives.
    end_s: float
    bubble_s: float = 0.0
    # None if the ranks need not take part all the time. Concurrent calls share their time.
    transfer_s: float | None = None


@dataclass(frozen=True)
class CallSpans:
    """Intervals, each with a row for each call of a rank."""

    bubble: Floats
    wait: Floats
    transfer: Floats


@derived
def splits(job: Job) -> dict[Call, Split]:
    """Only of the calls whose waiting can be told apart."""
    found, pipeline_of = dict(_of_messages(job)), pipelines(job)
    tolerance_s = CLOCK_ERROR_SHARE * float(next(iter(job.records.values())).steps_s.mean())
    shared = []
    for one in (one for one in instances(job) if len(one.calls) > 1):
        waits_s = _waits_s(one, clock_offsets_s(job), tolerance_s)
        # What a stage waits for another stage of its own pipeline is part of the bubble.
        stages = group_by(waits_s.keys() & pipeline_of.keys(), lambda rank: pipeline_of[rank][0])
        least_s = {first: min(map(waits_s.__getitem__, own)) for first, own in stages.items()}
        for rank, wait_s in waits_s.items():
            bubble_s = wait_s - least_s[pipeline_of[rank][0]] if rank in pipeline_of else 0.0
            found[one.calls[rank]] = Split(wait_s - bubble_s, one.calls[rank].end_s, bubble_s)
        if waits_s and one.first.operation not in ROOTED:
            shared += [(rank, id(call.group), call) for rank, call in one.calls.items()]
    for own in group_by(shared, lambda three: three[:2]).values():
        _set_transfers([call for *_, call in own], found)
    return found


def _waits_s(
    instance: Instance, offsets_s: Mapping[int, float], tolerance_s: float
) -> dict[int, float]:
    """Empty if they cannot be told."""
    calls, operation = instance.calls, instance.first.operation
    least_s = min(call.time_s for call in calls.values())
    by_length = {rank: round(call.time_s - least_s, 10) for rank, call in calls.items()}
    if not calls.keys() <= offsets_s.keys():
        return by_length if operation in END_TOGETHER else {}
    starts_s = {rank: call.start_s - offsets_s[rank] for rank, call in calls.items()}
    ends_s = [call.end_s - offsets_s[rank] for rank, call in calls.items()]
    # Calls that never ran at the same time are different collectives: a trace can lose events.
    if operation not in ROOTED and max(starts_s.values()) - min(ends_s) > tolerance_s:
        return {}
    are_together = max(ends_s) - min(ends_s) < max(CLOCK_ERROR_S, END_SHARE * least_s)
    if operation in END_TOGETHER or (are_together and operation not in ROOTED):
        return by_length
    if operation == UNKNOWN:
        return {}
    # A rank that has finished before another starts did not wait for that one.
    ordered_s = np.sort(list(starts_s.values()))
    lasts_s = ordered_s[np.searchsorted(ordered_s, ends_s, "right") - 1].tolist()
    return {rank: last_s - starts_s[rank] for rank, last_s in zip(calls, lasts_s, strict=True)}


def _set_transfers(calls: Sequence[Call], found: Mapping[Call, Split]) -> None:
    """Gloo runs two collectives of a group at once. Each gets its share of the time."""
    own = [found[call] for call in calls]
    windows = as_intervals(
        (call.start_s + one.bubble_s + one.wait_s, call.end_s)
        for call, one in zip(calls, own, strict=True)
    )
    for one, share_s in zip(own, shares_s(windows).tolist(), strict=True):
        one.transfer_s = share_s


@derived
def all_messages(job: Job) -> list[Message]:
    """Those between ranks whose clocks are aligned."""
    offsets_s = clock_offsets_s(job)
    named = [one for one in messages(job) if {one.sender, one.receiver} <= offsets_s.keys()]
    return named + messages_by_time(job, offsets_s, CLOCK_ERROR_S)


def _of_messages(job: Job) -> Iterator[tuple[Call, Split]]:
    offsets_s, roles = clock_offsets_s(job), call_roles(job)
    # For each call, when each peer's call began, on the call's own clock.
    peers: dict[Call, list[float]] = {}
    ends_s = _gloo_ends_s(job)
    for one in all_messages(job):
        shift_s = offsets_s[one.sender] - offsets_s[one.receiver]
        for call, peer, by_s in (one.send, one.receive, shift_s), (one.receive, one.send, -shift_s):
            peers.setdefault(call, []).append(peer.start_s + by_s)
    for call, starts_s in peers.items():
        if len(starts_s) < len(call.sends_to + call.receives_from):
            continue
        # A small send is buffered, and does not wait for its receive.
        met_s = max([call.start_s, *(start_s for start_s in starts_s if start_s < call.end_s)])
        end_s = max(ends_s.get(call, call.end_s), met_s)
        bubble_s = met_s - call.start_s if roles[call] == "pp" else 0.0
        yield (
            call,
            Split(round(met_s - call.start_s - bubble_s, 10), end_s, bubble_s, end_s - met_s),
        )


def _gloo_ends_s(job: Job) -> dict[Call, float]:
    """Gloo records a send or a receive until the script waits for it, which can be much later.

    So a message shows its time only if its receiver was idle. Others get the time of such ones.
    """
    offsets_s, found = clock_offsets_s(job), dict[Call, float]()
    of_gloo = (one for one in all_messages(job) if one.send.kernel is None)
    for own in group_by(of_gloo, lambda one: (one.receiver, one.send.elements)).values():
        shifts_s = np.array([offsets_s[one.sender] - offsets_s[one.receiver] for one in own])
        spans = as_intervals((one.receive.start_s, one.receive.end_s) for one in own)
        spans[:, 0] = np.clip([one.send.start_s for one in own] - shifts_s, *spans.T)
        times_s = np.diff(spans)[:, 0]
        is_idle = covered_s(job.records[own[0].receiver].work[COMPUTE], spans) <= times_s / 10
        usual_s = np.median(times_s[is_idle]) if is_idle.any() else times_s.min()
        ends_s = spans[:, 0] + np.where(is_idle, times_s, np.minimum(times_s, usual_s))
        for one, end_s, shift_s in zip(own, ends_s.tolist(), shifts_s.tolist(), strict=True):
            found |= {one.receive: end_s, one.send: min(one.send.end_s, end_s + shift_s)}
    return found


@derived
def pipelines(job: Job) -> dict[int, tuple[int, ...]]:
    """For each rank of a pipeline, all ranks of that pipeline in order."""
    found: dict[int, tuple[int, ...]] = {}
    roles = call_roles(job)
    for two in {(one.sender, one.receiver) for one in all_messages(job) if roles[one.send] == "pp"}:
        joined = tuple(sorted({other for rank in two for other in found.get(rank, (rank,))}))
        found |= dict.fromkeys(joined, joined)
    return found


@derived
def call_spans(job: Job) -> dict[int, CallSpans]:
    """A call whose waiting cannot be told apart is all transfer."""
    known, found = splits(job), {}
    for rank, record in job.records.items():
        rows = [
            (call.start_s, one.bubble_s, one.wait_s, one.end_s)
            for call in record.calls
            for one in [known.get(call) or Split(0.0, call.end_s)]
        ]
        edges = np.reshape(rows, (-1, 4))
        edges[:, :3] = np.minimum(edges[:, :3].cumsum(axis=1), edges[:, 3:])
        found[rank] = CallSpans(edges[:, :2], edges[:, 1:3], edges[:, 2:])
    return found
