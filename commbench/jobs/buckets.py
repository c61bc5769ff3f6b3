"""Feeds a DDP job's gradients, ready times and transfers to `tune`'s simulator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from commbench.core.caching import derived
from commbench.core.case import Chunk
from commbench.jobs.record import Call, Job
from commbench.jobs.step_times import step_times
from commbench.jobs.totals import PredictedCap
from commbench.jobs.waiting import splits
from commbench.tuning.buckets import BucketRule, Layout, layout_bytes
from commbench.tuning.caps import cap_order
from commbench.tuning.search import CapSearch
from commbench.tuning.simulation import QueuedCosts, StepCosts, predict_step_s

# A job's few bucket sizes say little about small messages, so the latency is at least this.
LEAST_LATENCY_S = {"gloo": 1e-4, "nccl": 1e-5}
_COMPRESSIONS = {"float16": "fp16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class Simulation:
    costs: StepCosts
    # The job's own.
    layout: Layout

    @cached_property
    def search(self) -> CapSearch:
        return CapSearch(self.costs, BucketRule())

    @cached_property
    def cap_in_use(self) -> Chunk:
        """The simplest setting that gives the job's buckets."""
        cap = self.search.cap_giving(self.layout)
        return layout_bytes(self.costs.gradients, self.layout) if cap is None else cap

    def overlap(self, cap: Chunk) -> float:
        layout, costs = self.search.layout(cap), self.costs
        free = QueuedCosts((1,), (0.0,))
        without = replace(costs, alone=free, beside_compute=free, launch_s=0.0)
        instant = replace(costs, ready_s=(0.0,) * len(costs.ready_s), optimizer_s=0.0)
        exposed_s = self.search.predicted_s(cap) - predict_step_s(without, layout)
        return 1 - exposed_s / predict_step_s(instant, layout)


@derived
def predicted_caps(job: Job) -> Sequence[PredictedCap]:
    if job.totals:
        return job.totals.caps
    if not (found := simulation(job)):
        return ()
    search, in_use = found.search, found.cap_in_use
    return [
        PredictedCap(
            cap,
            cap == in_use,
            search.bucket_bytes(cap),
            search.predicted_s(cap),
            found.overlap(cap),
        )
        for cap in sorted({*search.curve(), search.best_even_cap, "default", in_use}, key=cap_order)
    ]


def cap_in_use(job: Job) -> PredictedCap | None:
    return next((one for one in predicted_caps(job) if one.in_use), None)


def best_cap(job: Job) -> tuple[PredictedCap, float]:
    """Also the largest fraction of the step that a cap saves. The job must have predictions."""
    # Each bucket costs more than the simulation knows, so of nearly equal caps the fewest win.
    least_s = min(one.step_s for one in predicted_caps(job))
    equal = (one for one in predicted_caps(job) if one.step_s <= 1.01 * least_s)
    best = min(equal, key=lambda one: (len(one.bucket_bytes), one.step_s))
    return best, 1 - least_s / (cap_in_use(job) or best).step_s


@derived
def simulation(job: Job) -> Simulation | None:
    """Of the rank that waits least, because a bucket's transfer has to wait for that one."""
    delays_s = step_times(job).get("delay_s", np.zeros((1, 1))).sum(axis=1)
    rank = job.ranks[int(delays_s.argmin())].rank
    record = job.records[rank]
    if not ((ddp := record.ddp) and ddp.passes):
        return None
    buckets = [[record.calls[index] for index in one.calls] for one in ddp.passes]
    tails_s = [
        record.steps[one.step].end_s - max(call.end_s for call in calls)
        for one, calls in zip(ddp.passes, buckets, strict=True)
    ]
    # The simulation adds the launches of its own buckets.
    launches_before = np.searchsorted([one[-1] for one in ddp.layout], range(len(ddp.gradients)))
    launch_s = float(np.median([one.launch_s for one in ddp.passes]))
    ready_s = np.median([one.ready_s for one in ddp.passes], axis=0)
    ready_s = np.maximum.accumulate(ready_s - launch_s * (launches_before + 1))
    known = ((call, splits(job).get(call)) for call in record.calls)
    transfers_s = {call: one.transfer_s for call, one in known if one and one.transfer_s}
    curve = _cost_curve(buckets, transfers_s, LEAST_LATENCY_S.get(job.world.backend, 0))
    sent_as = buckets[-1][0].dtype
    costs = StepCosts(
        ddp.gradients,
        forward_s=float(ready_s[0]),
        ready_s=tuple(map(float, ready_s)),
        unpack_s=0.0,
        optimizer_s=max(float(np.median(tails_s)), 0.0),
        alone=curve,
        beside_compute=curve,
        compute_loss=0.0,
        compress=None if sent_as == ddp.gradients[0].dtype else _COMPRESSIONS.get(sent_as or ""),
        launch_s=launch_s,
    )
    return Simulation(costs, ddp.layout)


def _cost_curve(
    steps: Sequence[Sequence[Call]], transfers_s: Mapping[Call, float], least_latency_s: float
) -> QueuedCosts:
    """Estimates latency + size / bandwidth, and keeps the total of the job's own buckets."""
    sizes = np.array([call.size_bytes(None) or 0 for call in steps[0]], dtype=float)
    by_step = [[transfers_s.get(call, call.time_s) for call in step] for step in steps]
    times_s = np.median(by_step, axis=0)
    # A fitted line would take one delayed bucket for a high latency, and advise fewer buckets.
    at_best_rate_s = sizes * (times_s / sizes.clip(1)).min()
    latency_s = max(least_latency_s, float(np.median(times_s - at_best_rate_s)))
    # Buckets that are all small cannot show the bandwidth.
    latency_s = min(latency_s, 0.9 * float(times_s.mean()))
    total_bytes = max(int(sizes.sum()), 2)
    total_s = float(times_s.sum()) - (len(sizes) - 1) * latency_s
    return QueuedCosts((1, total_bytes), (latency_s, max(total_s, 1e-9)))
