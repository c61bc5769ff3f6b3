"""Estimates a step's costs from backward passes timed with and without concurrent transfers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from commbench.analysis.overlap import slowest
from commbench.analysis.statistics import trimmed_mean
from commbench.core.results import CaseResult, Floats
from commbench.tuning.buckets import Gradient
from commbench.tuning.simulation import QueuedCosts, StepCosts

# For a tensor this small, a hook's work is negligible compared with the call overhead.
SMALL_TENSOR_BYTES = 16 * 1024


@dataclass(frozen=True)
class BackwardTimes:
    """Seconds, counted from a step's start. Each array's first axes are rank and round."""

    forward_s: Floats
    # The last axis of these two is the gradient: the time in the hook, and when that ended.
    hook_s: Floats
    ready_s: Floats
    backward_end_s: Floats
    step_end_s: Floats

    @property
    def gradient_span_s(self) -> Floats:
        """From the first gradient to the last, on each round's slowest rank."""
        return np.asarray((self.ready_s[..., -1] - self.ready_s[..., 0]).max(axis=0))


@dataclass(frozen=True)
class Loaded:
    """Passes during which `count` transfers of one size were queued, at the first gradient."""

    size_bytes: int
    count: int
    passes: BackwardTimes
    queue_end_s: Floats


def fit_costs(
    gradients: Sequence[Gradient], quiet: BackwardTimes, alone: QueuedCosts, loads: Sequence[Loaded]
) -> StepCosts:
    # These passes called the hook for each tensor. A real step calls it for each bucket.
    small = [gradient.size_bytes <= SMALL_TENSOR_BYTES for gradient in gradients]
    hook_s = float(np.median(quiet.hook_s[..., small])) if any(small) else 0.0
    hooked_s = hook_s * np.arange(1, len(gradients) + 1)
    # A bucket's transfer needs its gradients from every rank.
    ready_s = np.maximum.accumulate(np.median(quiet.ready_s.max(axis=0), axis=0) - hooked_s)
    quiet_span_s = float(np.median(quiet.gradient_span_s))
    beside_s, lost_s, served_s = [], [], []
    for load, each_s in zip(loads, alone.at([load.size_bytes for load in loads]), strict=True):
        start_s = load.passes.ready_s[..., 0].max(axis=0)
        computed_s = load.passes.ready_s[..., -1].max(axis=0)
        sent_s = load.queue_end_s.max(axis=0)
        together_s = np.maximum(np.minimum(computed_s, sent_s) - start_s, 0)
        # The transfers that were still queued when compute ended ran at their standalone speed.
        queue_s = load.count * each_s
        served = np.maximum(queue_s - np.maximum(sent_s - computed_s, 0), queue_s / 20)
        beside_s.append(each_s * max(float(np.median(together_s / served)), 1.0))
        lost_s += list(load.passes.gradient_span_s - quiet_span_s)
        served_s += list(served)
    # One pass is too noisy to estimate the slowdown, so all sizes are pooled.
    loss = trimmed_mean(np.array(lost_s)) / trimmed_mean(np.array(served_s))
    return StepCosts(
        tuple(gradients),
        _typical(quiet.forward_s),
        tuple(map(float, ready_s)),
        unpack_s=_typical(quiet.backward_end_s - quiet.ready_s[..., -1]),
        optimizer_s=_typical(quiet.step_end_s - quiet.backward_end_s),
        alone=alone,
        beside_compute=_with_compute(alone, [load.size_bytes for load in loads], beside_s),
        # Values outside 0 to 1 are noise: at worst, a transfer stops the compute while it runs.
        compute_loss=min(max(loss, 0.0), 1.0),
        largest_load_bytes=loads[-1].size_bytes,
        hook_s=hook_s,
    )


def typical_forward_s(timed: Sequence[CaseResult]) -> float:
    """No cap changes the forward pass, so it shows how fast the machine was during these steps."""
    return float(np.median([slowest(result.samples, "forward_s") for result in timed]))


def _typical(durations_s: Floats) -> float:
    return float(np.median(durations_s.max(axis=0)))


def _with_compute(
    alone: QueuedCosts, sizes: Sequence[int], times_s: Sequence[float]
) -> QueuedCosts:
    """Sizes above the largest one measured with compute slow down by the same factor."""
    slowdown = times_s[-1] / alone.at(sizes[-1:])[0]
    larger = [size for size in alone.sizes_bytes if size > sizes[-1]]
    return QueuedCosts((*sizes, *larger), (*times_s, *(slowdown * s for s in alone.at(larger))))
