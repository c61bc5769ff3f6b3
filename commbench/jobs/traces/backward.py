"""What one rank's backward passes show of DDP: its buckets, and when each gradient was ready."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from operator import attrgetter

import numpy as np

from commbench.core.grouping import group_by
from commbench.core.results import Floats
from commbench.jobs.record import DDP, BackwardPass, Call, Ddp, Gap
from commbench.jobs.traces.gpu_work import GpuWork
from commbench.jobs.traces.rank_events import RankEvents
from commbench.jobs.traces.steps import BACKWARD, Steps
from commbench.jobs.traces.tensors import input_tensors
from commbench.tuning.buckets import Gradient, Layout

_ACCUMULATE = "torch::autograd::AccumulateGrad"
LEAST_LEAD_S = 1e-4


@dataclass(frozen=True)
class DdpStep:
    # The all-reduce of each bucket. Empty if they cannot be told from other all-reduces.
    buckets: tuple[Call, ...]
    # The backward passes that sent gradients. With no_sync, only the last one does.
    synced_passes: int
    has_shapes: bool
    # These are empty unless the gradients' shapes add up to the buckets.
    gradients: tuple[Gradient, ...]
    layout: Layout
    ready_s: tuple[float, ...]
    launch_s: float


def ddp_of(
    events: RankEvents, compute: GpuWork, steps: Steps, calls: Sequence[Call]
) -> tuple[Ddp | None, Gap | None]:
    """Also says why its buckets cannot be simulated, if more in the trace could have helped."""
    if not (by_index := _ddp_steps(events, compute, steps, calls)):
        return None, None
    *_, last = found = list(by_index.values())
    sizes = tuple(call.size_bytes(None) or 0 for call in last.buckets)
    reductions = [one for one in calls if one.step == max(by_index) and _is_bucket(one)]
    if last.synced_passes > 1:
        # Each model's buckets have sizes of their own.
        sizes = tuple(dict.fromkeys(call.size_bytes(None) or 0 for call in reductions))
    repeats = 1 + max((one.passes_after for one in reductions), default=0)
    ddp = Ddp(sizes if sizes and all(sizes) else None, repeats, gradient_count=len(last.ready_s))
    if not (known := [step for step in found if step.layout and step.synced_passes == 1]):
        if any(step.synced_passes > 1 for step in found):
            return ddp, None
        return ddp, "bucket-order" if any(step.has_shapes for step in found) else "gradient-shapes"
    # DDP rebuilds its buckets in the second step, so the last step has the lasting ones.
    gradients, layout = known[-1].gradients, known[-1].layout
    places = {call: place for place, call in enumerate(calls)}
    passes = (
        BackwardPass(index, tuple(places[one] for one in step.buckets), step.ready_s, step.launch_s)
        for index, step in by_index.items()
        if (step.layout, step.gradients, step.synced_passes) == (layout, gradients, 1)
    )
    return replace(ddp, gradients=gradients, layout=layout, passes=tuple(passes)), None


def _is_bucket(call: Call) -> bool:
    return (call.library, call.operation) == (DDP, "allreduce") and call.dtype != "int32"


def _ddp_steps(
    events: RankEvents, compute: GpuWork, steps: Steps, calls: Sequence[Call]
) -> dict[int, DdpStep]:
    """By index, the steps in which DDP sent gradients."""
    forward_s = events.spans(events.named("DistributedDataParallel.forward"))[:, 0]
    # DDP's hook runs after a gradient is accumulated, within the same function of the graph.
    hooks = events.spans(events.named(f"{BACKWARD}: {_ACCUMULATE}"))
    launches = events.spans(events.named("c10d::allreduce_") or events.named("nccl:all_reduce"))
    if not len(forward_s) or not len(hooks):
        return {}
    launched = np.diff(np.searchsorted(launches[:, 0], hooks))[:, 0]
    pass_of = np.searchsorted(forward_s, hooks[:, 0])
    step_of = steps.indices_at(hooks[:, 0])
    accumulations = events.named(_ACCUMULATE)
    accumulated_s = events.spans(accumulations)[:, 0]
    ready_s = compute.finished_s(hooks[:, 1])
    reductions = group_by(
        (one for one in calls if one.operation == "allreduce"), attrgetter("step")
    )
    launch_s = float(np.median(np.diff(launches))) if len(launches) else 0.0
    found, known = {}, dict[Gradient, Gradient]()
    by_step = group_by(range(len(hooks)), step_of.tolist().__getitem__)
    for step, start_s in enumerate(steps.windows[:, 0]):
        own = np.array(by_step.get(step, []), dtype=int)
        if not len(synced := np.unique(pass_of[own[launched[own] > 0]])):
            continue
        own = own[pass_of[own] == synced[-1]]
        first, last = np.searchsorted(accumulated_s, [hooks[own][0, 0], hooks[own][-1, 1]])
        tensors = (one for event in accumulations[first:last] for one in input_tensors(event))
        gradients = tuple(known.setdefault(one, one) for one in tensors)
        during = [call for call in reductions.get(step, ()) if hooks[own[0], 0] <= call.launch_s]
        has_shapes = bool(gradients)
        layout = _layout(launched[own]) if len(gradients) == len(own) else ()
        if not (buckets := _with_sizes_of(layout, gradients, during)):
            gradients, layout = (), ()
            buckets = _first_calls(int(launched[own].sum()), during)
        # A host that runs ahead of its GPU has time to spare.
        host_bound_share = np.mean(ready_s[own] - hooks[own, 1] < LEAST_LEAD_S)
        delay_s = float(launch_s * host_bound_share)
        ready = tuple((ready_s[own] - start_s).tolist())
        found[step] = DdpStep(buckets, len(synced), has_shapes, gradients, layout, ready, delay_s)
    return found


def _layout(launched: Floats) -> Layout:
    """If gradients are ready in their buckets' order, each bucket's last starts its transfer."""
    if launched.max() > 1 or not launched[-1]:
        return ()
    ends = [0, *map(int, np.flatnonzero(launched) + 1)]
    return tuple(tuple(range(start, end)) for start, end in pairwise(ends))


def _with_sizes_of(
    layout: Layout, gradients: Sequence[Gradient], calls: Sequence[Call]
) -> tuple[Call, ...]:
    """The call of each bucket, or none if any is missing. Gloo's threads can reorder calls."""
    lengths = [sum(gradients[position].elements for position in bucket) for bucket in layout]
    if Counter(lengths) - Counter(call.elements or 0 for call in calls):
        return ()
    by_length = group_by(reversed(calls), lambda call: call.elements)
    return tuple(by_length[length].pop() for length in lengths)


def _first_calls(count: int, calls: Sequence[Call]) -> tuple[Call, ...]:
    """The first `count` calls, without the map of used parameters that find_unused sends."""
    first = calls[:count] if len(calls) >= count else ()
    return tuple(call for call in first if call.dtype != "int32")
