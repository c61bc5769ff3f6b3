"""What one rank did besides communicating, as intervals of each kind of work."""

import re

import numpy as np

from commbench.core.results import Floats
from commbench.jobs.intervals import covered_s, union, within, without
from commbench.jobs.record import COMPUTE, COPY, GARBAGE, HOST_BUSY, LOADER, QUEUED
from commbench.jobs.traces.gpu_work import GpuWork, gpu_work
from commbench.jobs.traces.rank_events import CPU_COMPUTE, RankEvents
from commbench.jobs.traces.steps import Steps

# Every kernel waits about this long after its launch, or after the kernel before it.
LAUNCH_LATENCY_S = 20e-6
# A longer call of CUDA's API was blocked. In a longer gap between launches, the host may have been.
BLOCKED_CALL_S, PYTHON_GAP_S = 20e-6, 2e-3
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
    blocked = _waiting_for_gpu(events)
    operators = events.spans(events.named(*CPU_COMPUTE))
    launching = without(union(operators, other_work), union(blocked, compute.spans))
    return of_host | {
        COMPUTE: union(compute.spans[steps.indices_at(compute.launched_s) >= 0]),
        COPY: _notable(without(copies, busy)),
        QUEUED: _notable(without(queued, union(busy, copies))),
        HOST_BUSY: within(without(launching, _notable(union(compute.queued))), comm.spans),
    }


def host_work_s(events: RankEvents, gpu: GpuWork, steps: Steps) -> Floats:
    """For each step. However fast its GPU and its network become, the host needs this long."""
    if not events.kernels:
        return np.zeros(len(steps.windows))
    # Between two launches that are close, the host ran Python, unless it waited for the first.
    launched_s = np.unique(gpu.launched_s[np.isfinite(gpu.launched_s)])
    gaps = np.column_stack([launched_s[:-1], launched_s[1:]])
    has_waited = abs(gaps[:, 1] - gpu.done_s(gaps[:, 1])) < LAUNCH_LATENCY_S
    python = gaps[(np.diff(gaps)[:, 0] < PYTHON_GAP_S) & ~has_waited]
    working = union(events.spans(events.named(*CPU_COMPUTE)), events.loading, python)
    edges_s = steps.host_edges_s.clip(max=events.end_s)
    windows = np.column_stack([edges_s[:-1], edges_s[1:]])
    return covered_s(without(working, _waiting_for_gpu(events)), windows)


def _waiting_for_gpu(events: RankEvents) -> Floats:
    """A launch waits too, if the GPU's queue is full."""
    calls = events.launches.values()
    return events.spans(
        one for one in calls if _WAITS_FOR_GPU.search(one.name) or one.dur > 1e6 * BLOCKED_CALL_S
    )


def _notable(spans: Floats) -> Floats:
    return np.asarray(spans[np.diff(spans)[:, 0] > LAUNCH_LATENCY_S])
