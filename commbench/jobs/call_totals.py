"""Sums up a job's calls by their operation, size, type and process group."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from commbench.core.caching import derived
from commbench.core.grouping import group_by
from commbench.jobs.imbalance import imbalance_of, is_uneven
from commbench.jobs.intervals import covered_s
from commbench.jobs.matching import Instance, instances
from commbench.jobs.record import COMPUTE, Call, Job
from commbench.jobs.roles import call_roles
from commbench.jobs.totals import CallKind, CallTotal, Purpose
from commbench.jobs.traces.known_kernels import NCCL
from commbench.jobs.waiting import call_spans, splits


@derived
def call_totals(job: Job) -> Sequence[CallTotal]:
    """The most costly first. `replay` and `compare` use these, which an edited script keeps."""
    return _totals(job, lambda call: Purpose())


@derived
def call_totals_by_purpose(job: Job) -> Sequence[CallTotal]:
    def purpose(call: Call) -> Purpose:
        kernel = None if NCCL.matches(call.kernel or "") else call.kernel
        role = call_roles(job)[call]
        return Purpose(role, call.phase, call.call_site, kernel, job.is_on_host(call))

    return _totals(job, purpose)


def _totals(job: Job, purpose_of: Callable[[Call], Purpose]) -> Sequence[CallTotal]:
    if job.totals:
        return job.totals.calls
    by_kind = group_by(instances(job), lambda one: (_kind(one, job), purpose_of(one.first)))
    totals = (_total(job, *key, own) for key, own in by_kind.items())
    return sorted(totals, key=lambda one: -one.calls * one.time_s)


def _kind(instance: Instance, job: Job) -> CallKind:
    """Uneven all-to-alls have another size each time, so their mean size is filled in later."""
    call, group = instance.first, instance.group
    members = None if group.size == job.world.world_size else tuple(group.members) or None
    size_bytes = None if is_uneven(instance) else instance.size_bytes
    return CallKind(call.operation, size_bytes, call.dtype, group.size, members)


@derived
def _concurrent_shares(job: Job) -> dict[Call, float]:
    found: dict[Call, float] = {}
    for rank, record in job.records.items():
        transfers = call_spans(job)[rank].transfer
        shares = covered_s(record.work[COMPUTE], transfers) / np.diff(transfers)[:, 0].clip(1e-9)
        found |= zip(record.calls, shares.clip(0, 1).tolist(), strict=True)
    return found


def _total(job: Job, kind: CallKind, purpose: Purpose, own: Sequence[Instance]) -> CallTotal:
    known, shares = splits(job), _concurrent_shares(job)
    every = [call for one in own for call in one.calls.values()]
    # Only those that were split, so that the time is the sum of the wait and the transfer.
    parts = {call: known[call] for call in every if call in known}
    times_s = [one.end_s - call.start_s - one.bubble_s for call, one in parts.items()]
    transfers_s = [one.transfer_s for one in parts.values() if one.transfer_s]
    if kind.size_bytes is None and (sizes := list(filter(None, (one.size_bytes for one in own)))):
        kind = replace(kind, size_bytes=round(fmean(sizes)))
    return CallTotal(
        kind,
        calls=max(Counter(rank for one in own for rank in one.calls).values()),
        time_s=max(fmean(times_s or [call.time_s for call in every]), 1e-9),
        wait_s=fmean(one.wait_s for one in parts.values()) if parts else None,
        transfer_s=fmean(transfers_s) if transfers_s else None,
        concurrent_share=fmean(shares[call] for call in parts or every),
        purpose=purpose,
        modules=tuple(dict.fromkeys(call.module for call in every if call.module)),
        imbalance=imbalance_of(own),
    )
