"""What one rank did besides communicating, as intervals of each kind of work."""

import re

import numpy as np

from commbench.core.results import Floats
from commbench.jobs.intervals import union, within, without
from commbench.jobs.record import COMPUTE, COPY, GARBAGE, HOST_BUSY, LOADER, QUEUED
from commbench.jobs.traces.gpu_work import GpuWork, gpu_work
from commbench.jobs.traces.rank_events import CPU_COMPUTE, RankEvents
from commbench.jobs.traces.steps import Steps

# Every kernel waits about this long after its launch, or after the kernel before it.
LAUNCH_LATENCY_S = 20e-6
_WAITS_FOR_GPU = re.compile("Synchronize|Memcpy|Free")


def work_of(events: RankEvents, comm: GpuWork, compute: GpuWork, steps: Steps) -> dict[str, Floats]:
    garbage = union(events.spans(events.named("commbench::garbage collection")))
    of_host = {LOADER: events.loading, GARBAGE: garbage}
    other_work = union(*of_host.values())
    if not events.kernels:
        return of_host | {COMPUTE: without(events.cpu_compute, garbage), HOST_BUSY: other_work}
    copying = gpu_work(events, events.copies)
    busy, copies = union(comm.spans, compute.spans), union(copying.spans)
    queued = union(comm.queued, compute.queued, copying.queued)
    blocked = events.spans(
        one for one in events.launches.values() if _WAITS_FOR_GPU.search(one.name)
    )
    operators = events.spans(events.named(*CPU_COMPUTE))
    launching = without(union(operators, other_work), union(blocked, compute.spans))
    return of_host | {
        COMPUTE: union(compute.spans[steps.indices_at(compute.launched_s) >= 0]),
        COPY: _notable(without(copies, busy)),
        QUEUED: _notable(without(queued, union(busy, copies))),
        HOST_BUSY: within(without(launching, _notable(union(compute.queued))), comm.spans),
    }


def _notable(spans: Floats) -> Floats:
    return np.asarray(spans[np.diff(spans)[:, 0] > LAUNCH_LATENCY_S])
