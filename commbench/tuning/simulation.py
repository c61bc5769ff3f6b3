"""Predicts a DDP step's time for any bucket layout, from costs that were measured once."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from pydantic import TypeAdapter

from commbench.tuning.buckets import Gradient, Layout, wire_messages

# During a transfer, compute keeps at least this fraction of its speed.
LEAST_COMPUTE_SPEED = 0.05


@dataclass(frozen=True)
class QueuedCosts:
    """The time per all-reduce in a queue of them, by size."""

    sizes_bytes: tuple[int, ...]
    times_s: tuple[float, ...]

    def at(self, sizes_bytes: Sequence[int]) -> list[float]:
        """Interpolates linearly, and extrapolates at the bandwidth of the largest size."""
        sizes = np.asarray(sizes_bytes, dtype=float)
        beyond = np.maximum(sizes / self.sizes_bytes[-1], 1)
        return list(map(float, np.interp(sizes, self.sizes_bytes, self.times_s) * beyond))


@dataclass(frozen=True)
class StepCosts:
    gradients: tuple[Gradient, ...]
    forward_s: float
    # From the step's start until each gradient is in its bucket, with nothing being sent.
    ready_s: tuple[float, ...]
    # The rest of the backward pass: mostly copying all buckets back into the gradients.
    unpack_s: float
    optimizer_s: float
    alone: QueuedCosts
    beside_compute: QueuedCosts
    # The seconds by which compute is delayed per second of concurrent transfer.
    compute_loss: float
    # Larger transfers were not timed during compute, because the backward pass was too short.
    largest_load_bytes: int = 0
    # What a call of the compression hook costs, whatever its bucket's size.
    hook_s: float = 0.0
    compress: str | None = None
    # Whether compute waits for each bucket's transfer.
    blocking: bool = False
    # What starting a transfer costs the compute thread, if `compute_loss` does not cover it.
    launch_s: float = 0.0

    def with_forward_s(self, forward_s: float) -> StepCosts:
        """The same step, scaled to a machine on which the forward pass takes `forward_s`."""
        drift = forward_s / self.forward_s
        return replace(
            self,
            forward_s=forward_s,
            ready_s=tuple(drift * time_s for time_s in self.ready_s),
            unpack_s=drift * self.unpack_s,
            optimizer_s=drift * self.optimizer_s,
        )


STEP_COSTS = TypeAdapter(StepCosts)


def predict_step_s(costs: StepCosts, layout: Layout) -> float:
    buckets = [[costs.gradients[position] for position in bucket] for bucket in layout]
    sent = [one.size_bytes for bucket in buckets for one in wire_messages(bucket, costs.compress)]
    transfers = list(zip(costs.alone.at(sent), costs.beside_compute.at(sent), strict=True))
    each = len(transfers) // len(buckets)

    hook_s = 0.0 if costs.compress in (None, "none") else costs.hook_s
    rank, computed_s = _Rank(costs.compute_loss), 0.0
    for index, bucket in enumerate(layout):
        # Buckets are sent in order, so one that is ready early waits for those before it.
        ready_s = max(computed_s, *(costs.ready_s[position] for position in bucket))
        rank.compute(ready_s - computed_s + hook_s + costs.launch_s)
        computed_s = ready_s
        rank.queue.extend(transfers[index * each : (index + 1) * each])
        if costs.blocking:
            rank.wait_until_left(0)
    total_bytes = sum(gradient.size_bytes for gradient in costs.gradients)
    for index, gradients in enumerate(buckets):
        rank.wait_until_left((len(buckets) - index - 1) * each)
        rank.compute(costs.unpack_s * sum(one.size_bytes for one in gradients) / total_bytes)
    return float(rank.now_s + costs.optimizer_s)


class _Rank:
    """One compute thread, and a link that processes a queue of transfers in order."""

    def __init__(self, compute_loss: float) -> None:
        self.now_s = 0.0
        # The remaining time of each transfer: on its own, and during compute.
        self.queue: deque[tuple[float, float]] = deque()
        self._compute_loss = compute_loss

    def compute(self, work_s: float) -> None:
        while self.queue and work_s > 0:
            alone_s, beside_s = self.queue.popleft()
            gained_s = max(beside_s - self._compute_loss * alone_s, LEAST_COMPUTE_SPEED * beside_s)
            if gained_s > work_s:
                left = 1 - work_s / gained_s
                self.queue.appendleft((left * alone_s, left * beside_s))
                self.now_s += (1 - left) * beside_s
                return
            self.now_s += beside_s
            work_s -= gained_s
        self.now_s += work_s

    def wait_until_left(self, transfers: int) -> None:
        while len(self.queue) > transfers:
            self.now_s += self.queue.popleft()[0]
