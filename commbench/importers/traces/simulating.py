"""Feeds a DDP job's gradients, ready times and transfers to `tune`'s simulator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from commbench.benchmarks.ddp.buckets import Layout
from commbench.benchmarks.ddp.spec import DdpCase
from commbench.benchmarks.tune.search import CapSearch
from commbench.benchmarks.tune.simulation import QueuedCosts, StepCosts, predict_step_s
from commbench.core.case import Chunk
from commbench.importers.traces.backward import DdpStep
from commbench.importers.traces.calls import Call
from commbench.importers.traces.rank_trace import RankTrace

# A job's few bucket sizes say little about small messages, so the latency is at least this.
LEAST_LATENCY_S = {"gloo": 1e-4, "nccl": 1e-5}
_COMPRESSIONS = {"float16": "fp16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class Simulation:
    costs: StepCosts
    # The job's own.
    layout: Layout

    @cached_property
    def size_bytes(self) -> int:
        return sum(gradient.size_bytes for gradient in self.costs.gradients)

    @cached_property
    def search(self) -> CapSearch:
        return CapSearch(DdpCase(benchmark="ddp-step", size_bytes=self.size_bytes), self.costs)

    @cached_property
    def cap_in_use(self) -> Chunk:
        """The simplest setting that gives the job's buckets."""
        sizes = (sum(self.costs.gradients[at].size_bytes for at in one) for one in self.layout)
        cap = self.search.cap_giving(self.layout)
        return tuple(sizes) if cap is None else cap

    def overlap(self, cap: Chunk) -> float:
        layout, costs = self.search.layout(cap), self.costs
        free = QueuedCosts((1,), (0.0,))
        without = replace(costs, alone=free, beside_compute=free, launch_s=0.0)
        instant = replace(costs, ready_s=(0.0,) * len(costs.ready_s), optimizer_s=0.0)
        exposed_s = self.search.predicted_s(cap) - predict_step_s(without, layout)
        return 1 - exposed_s / predict_step_s(instant, layout)


def simulate(trace: RankTrace, transfers_s: Mapping[Call, float]) -> Simulation | None:
    """`trace` is of the rank that arrives last, because a bucket's transfer has to wait for it."""
    known = [step for step in trace.ddp.values() if step.layout and step.synced_passes == 1]
    if not known:
        return None
    # DDP rebuilds its buckets in the second step, so the last step has the lasting ones.
    last = known[-1]
    steps = {
        index: step
        for index, step in trace.ddp.items()
        if (step.layout, step.gradients, step.synced_passes) == (last.layout, last.gradients, 1)
    }
    tails_s = [
        trace.steps.windows[index, 1] - max(call.end_s for call in step.buckets)
        for index, step in steps.items()
    ]
    # The simulation adds the launches of its own buckets.
    launches_before = np.searchsorted([one[-1] for one in last.layout], range(len(last.gradients)))
    launch_s = float(np.median([step.launch_s for step in steps.values()]))
    ready_s = np.median([step.ready_s for step in steps.values()], axis=0)
    ready_s = np.maximum.accumulate(ready_s - launch_s * (launches_before + 1))
    curve = _cost_curve(list(steps.values()), transfers_s, LEAST_LATENCY_S.get(trace.backend, 0))
    sent_as = last.buckets[0].dtype
    costs = StepCosts(
        last.gradients,
        forward_s=float(ready_s[0]),
        ready_s=tuple(map(float, ready_s)),
        unpack_s=0.0,
        optimizer_s=max(float(np.median(tails_s)), 0.0),
        alone=curve,
        beside_compute=curve,
        compute_loss=0.0,
        compress=None if sent_as == last.gradients[0].dtype else _COMPRESSIONS.get(sent_as or ""),
        launch_s=launch_s,
    )
    return Simulation(costs, last.layout)


def _cost_curve(
    steps: Sequence[DdpStep], transfers_s: Mapping[Call, float], least_latency_s: float
) -> QueuedCosts:
    """Fits latency + size / bandwidth, and keeps the total of the job's own buckets."""
    sizes = np.array([call.size_bytes(None) or 0 for call in steps[0].buckets], dtype=float)
    by_step = [[transfers_s.get(call, call.time_s) for call in step.buckets] for step in steps]
    times_s = np.median(by_step, axis=0)
    latency_s = least_latency_s
    if sizes.max() > 2 * sizes.min():
        latency_s = max(latency_s, float(np.polyfit(sizes, times_s, 1)[1]))
    # Buckets that are all small cannot show the bandwidth.
    latency_s = min(latency_s, 0.9 * float(times_s.mean()))
    total_bytes = max(int(sizes.sum()), 2)
    total_s = float(times_s.sum()) - (len(sizes) - 1) * latency_s
    return QueuedCosts((1, total_bytes), (latency_s, max(total_s, 1e-9)))
