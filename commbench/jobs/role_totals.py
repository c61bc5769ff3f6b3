"""Sums up a job's communication by the kind of parallelism that it serves."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from commbench.core.caching import derived
from commbench.core.collectives import COLLECTIVES
from commbench.core.grouping import group_by
from commbench.core.results import Floats
from commbench.jobs.intervals import covered_s, union, without
from commbench.jobs.matching import Instance, instances
from commbench.jobs.record import COMPUTE, Job, Role
from commbench.jobs.roles import call_roles
from commbench.jobs.waiting import call_spans, splits


@dataclass(frozen=True, eq=False)
class RoleTotal:
    role: Role | None
    on_host: bool
    # Seconds in each step, as the mean over all traced ranks.
    comm_s: Floats
    exposed_s: Floats
    exposed_transfer_s: Floats
    # None if waiting cannot be told apart in most of its time.
    wait_s: Floats | None
    # Per rank and step. The bytes are None unless most calls have a size.
    calls: float
    size_bytes: float | None
    busbw_gb_s: float | None


@derived
def role_totals(job: Job) -> Sequence[RoleTotal]:
    """The most exposed first. A result of format 8 has none."""
    if job.totals:
        return ()
    roles = call_roles(job)
    by_role = group_by(instances(job), lambda one: (roles[one.first], job.is_on_host(one.first)))
    places = {call: n for record in job.records.values() for n, call in enumerate(record.calls)}
    totals = []
    for (role, on_host), own in by_role.items():
        calls = [(rank, call) for one in own for rank, call in one.calls.items()]
        sums_s = sum(
            _times_s(job, rank, [places[call] for _, call in of_rank])
            for rank, of_rank in group_by(calls, lambda two: two[0]).items()
        )
        comm_s, exposed_s, sending_s, wait_s = np.divide(sums_s, len(job.records))
        split_s = sum(call.time_s for _, call in calls if call in splits(job))
        # In a pipeline, whatever cannot be split is mostly bubble.
        is_split = split_s > (0.95 if role == "pp" else 0.5) * sum(call.time_s for _, call in calls)
        sizes = [one.size_bytes * len(one.calls) for one in own if one.size_bytes is not None]
        count = len(job.records) * job.steps
        size_bytes = sum(sizes) / count if len(sizes) > len(own) / 2 else None
        wait, rate = (wait_s, _busbw_gb_s(job, own)) if is_split else (None, None)
        totals.append(
            RoleTotal(
                role,
                on_host,
                comm_s,
                exposed_s,
                sending_s,
                wait,
                len(calls) / count,
                size_bytes,
                rate,
            )
        )
    return sorted(totals, key=lambda one: (one.on_host, -one.exposed_s.sum()))


def _times_s(job: Job, rank: int, calls: list[int]) -> Floats:
    record, spans = job.records[rank], call_spans(job)[rank]
    compute, windows = record.work[COMPUTE], record.windows[: job.steps]
    transfers = union(spans.transfer[calls])
    comm = union(transfers, spans.wait[calls])
    comm_s = covered_s(comm, windows)
    exposed_s = [covered_s(without(one, compute), windows) for one in (comm, transfers)]
    parts_s = np.clip([comm_s, *exposed_s, comm_s - covered_s(transfers, windows)], 0, comm_s)
    return np.asarray(parts_s.round(11))


def _busbw_gb_s(job: Job, own: Sequence[Instance]) -> float | None:
    bus_bytes = time_s = 0.0
    for one in (one for one in own if one.first.operation in COLLECTIVES and one.size_bytes):
        factor = COLLECTIVES[one.first.operation].bus_factor(one.group.size or 2)
        for split in filter(None, map(splits(job).get, one.calls.values())):
            if split.transfer_s:
                bus_bytes += factor * (one.size_bytes or 0)
                time_s += split.transfer_s
    return bus_bytes / time_s / 1e9 if time_s else None
