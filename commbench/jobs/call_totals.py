"""Sums up a job's calls by their operation, size, type and process group."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from commbench.core.caching import derived
from commbench.core.grouping import group_by
from commbench.jobs.intervals import covered_s
from commbench.jobs.record import COMPUTE, Call, Job
from commbench.jobs.totals import CallKind, CallTotal
from commbench.jobs.waiting import Instance, match_calls, waits_and_transfers


@derived
def call_totals(job: Job) -> Sequence[CallTotal]:
    """The most costly first."""
    if job.totals:
        return job.totals.calls
    covered: dict[Call, float] = {}
    for rank, record in job.records.items():
        _, transfers = waits_and_transfers(job)[rank]
        shares = covered_s(record.work[COMPUTE], transfers) / np.diff(transfers)[:, 0].clip(1e-9)
        covered |= zip(record.calls, shares.clip(0, 1).tolist(), strict=True)
    by_kind = group_by(match_calls(job).instances, lambda one: _kind(one, job.world.world_size))
    totals = (_total(kind, own, covered) for kind, own in by_kind.items())
    return sorted(totals, key=lambda one: -one.calls * one.time_s)


def _kind(instance: Instance, world_size: int) -> CallKind:
    call, group = instance.first, instance.group
    members = None if group.size == world_size else tuple(group.members) or None
    return CallKind(call.operation, instance.size_bytes, call.dtype, group.size, members)


def _total(
    kind: CallKind, instances: Sequence[Instance], covered: Mapping[Call, float]
) -> CallTotal:
    # So that the time is the sum of the wait and the transfer.
    matched = [one for one in instances if one.waits_s] or instances
    calls = [call for one in matched for call in one.calls.values()]
    waits_s = [wait_s for one in instances for wait_s in one.waits_s.values()]
    transfers_s = [one.transfer_s for one in instances if one.transfer_s]
    return CallTotal(
        kind,
        calls=max(Counter(rank for one in instances for rank in one.calls).values()),
        time_s=max(fmean(call.time_s for call in calls), 1e-9),
        wait_s=fmean(waits_s) if waits_s else None,
        transfer_s=fmean(transfers_s) if transfers_s else None,
        concurrent_share=fmean(covered[call] for call in calls),
    )
