"""What `tune` profiles: when gradients become ready, transfers, and both concurrently."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

from commbench.benchmarks.ddp.hooks import Reduce, Reduced, awaited, reduction
from commbench.benchmarks.ddp.spec import DdpCase, awaits_each_bucket
from commbench.benchmarks.ddp.training import Trainer
from commbench.benchmarks.ddp.workload import Wrapped, reduce_all
from commbench.benchmarks.tune.costs import BackwardTimes, Loaded, fit_costs
from commbench.core.results import TRANSFER_SPAN, Floats
from commbench.core.units import KIB, MIB
from commbench.tuning.buckets import wire_messages
from commbench.tuning.simulation import QueuedCosts, StepCosts
from commbench.worker.loop import Timing, TimingLoop
from commbench.worker.peers import Peers
from commbench.worker.workload import Action, Marks

READY_SPAN = "ready"
SMALLEST_BYTES, SIZE_STEP = 4 * KIB, 4
# A transfer that takes this long shows the link's rate; larger ones are scaled from it.
LONG_TRANSFER_S = 0.04
# A queue that is timed alone has about this size, within these counts.
QUEUE_BYTES, LEAST_QUEUED, MOST_QUEUED = 4 * MIB, 2, 64
# The fraction of the backward pass that concurrent transfers would take, with no slowdown.
LOAD_SHARE = 0.6


class _Observer:
    """A hook that records when each gradient is ready, and may start other transfers."""

    def __init__(self, local_work: Reduce) -> None:
        self._local_work = local_work
        self._marks: Marks | None = None
        self._load: Sequence[torch.Tensor] = ()
        self.pending: list[torch.futures.Future[None]] = []

    def watch(self, load: Sequence[torch.Tensor], marks: Marks) -> None:
        self._marks, self._load = marks, load

    def __call__(self, bucket: dist.GradBucket) -> Reduced:
        if self._marks is None:
            return self._local_work(bucket)
        end_hook = self._marks.begin(READY_SPAN)
        future = self._local_work(bucket)
        end_hook()
        if self._load and bucket.index() == 0:
            end_load = self._marks.begin(TRANSFER_SPAN)
            sent = [dist.all_reduce(part, async_op=True).get_future() for part in self._load]
            self.pending = [*sent, sent[-1].then(lambda _: end_load())]
        return future


class CostProbe:
    """Allocates in its constructor and communicates only in `connect`, as `Workloads` does."""

    def __init__(self, cases: Sequence[DdpCase], peers: Peers) -> None:
        # Compiled with one bucket per tensor, the graph would be split at every tensor.
        self._case = replace(cases[0], compile=False)
        self._peers = peers
        self._trainer = Trainer(self._case, peers)
        room_bytes = LEAST_QUEUED * max(self._case.size_bytes // 2, QUEUE_BYTES)
        self._scratch = torch.zeros(room_bytes, dtype=torch.uint8, device=peers.device)

    def connect(self, progress: Callable[[float], None]) -> None:
        local_work: Reduce = partial(noop_hook, None)
        if self._case.compressed:
            # In a group of one, the real hook does all its arithmetic and sends nothing.
            alone = self._peers.backend.split([[rank] for rank in range(self._peers.size)])
            local_work = awaited(reduction(self._case.compress, self._peers.backend_name, alone))
        self._observer = _Observer(local_work)
        # With one bucket per tensor, the hook sees DDP's own order. The weights are not updated.
        self._wrapped = Wrapped(self._trainer, self._case.chunked(0), self._observer, learn=False)
        self._gradients = [one for bucket in self._wrapped.buckets() for one in bucket]
        largest = max(self._gradients, key=lambda gradient: gradient.size_bytes)
        wire_dtype = wire_messages([largest], self._case.compress)[0].dtype
        self._scratch = self._scratch[: len(self._scratch) // 16 * 16].view(
            getattr(torch, wire_dtype)
        )
        progress(1.0)

    def measure(self, loop: TimingLoop, budget_s: float) -> StepCosts:
        """The same costs on every rank."""
        alone = self._transfer_costs(loop)
        first = loop.time(self._step(()))
        loads = _loads(alone, LOAD_SHARE * float(self._passes([first]).gradient_span_s[0]))
        queues = [(), *(self._queue(size, count) for size, count in loads)]
        quiet, *timings = loop.interleaved(list(map(self._step, queues)), budget_s)
        loaded = [
            Loaded(size, count, self._passes(steps), self._last_end_s(steps, TRANSFER_SPAN))
            for (size, count), steps in zip(loads, timings, strict=True)
        ]
        costs = fit_costs(self._gradients, self._passes([first, *quiet]), alone, loaded)
        blocking = awaits_each_bucket(self._case.compress)
        return replace(costs, compress=self._case.compress, blocking=blocking)

    def _transfer_costs(self, loop: TimingLoop) -> QueuedCosts:
        sizes, times_s = [], []
        size = SMALLEST_BYTES
        while size * LEAST_QUEUED <= self._scratch.nbytes:
            count = min(max(QUEUE_BYTES // size, LEAST_QUEUED), MOST_QUEUED)
            sizes.append(size)
            times_s.append(
                loop.typical_s(Action(partial(reduce_all, self._queue(size, count)))) / count
            )
            if times_s[-1] >= LONG_TRANSFER_S:
                break
            size *= SIZE_STEP
        return QueuedCosts(tuple(sizes), tuple(times_s))

    def _queue(self, size_bytes: int, count: int) -> list[torch.Tensor]:
        """Zeros stay zeros, so a long queue may use the same memory again."""
        length = size_bytes // self._scratch.itemsize
        places = len(self._scratch) // length
        return [self._scratch.narrow(0, index % places * length, length) for index in range(count)]

    def _step(self, load: Sequence[torch.Tensor]) -> Action:
        step = self._wrapped.step(before=partial(self._observer.watch, load))

        def run(marks: Marks) -> None:
            step.run(marks)
            while self._observer.pending:
                self._observer.pending.pop().wait()

        return replace(step, run=run)

    def _passes(self, steps: Sequence[Timing]) -> BackwardTimes:
        def lengths(name: str) -> Floats:
            return np.diff(self._spans(steps, name))[..., 0]

        return BackwardTimes(
            forward_s=lengths("forward").sum(axis=-1),
            hook_s=lengths(READY_SPAN),
            ready_s=self._spans(steps, READY_SPAN)[..., 1],
            backward_end_s=self._last_end_s(steps, "backward"),
            step_end_s=self._last_end_s(steps, "optimizer"),
        )

    def _last_end_s(self, steps: Sequence[Timing], name: str) -> Floats:
        return self._spans(steps, name)[..., -1, 1]

    def _spans(self, steps: Sequence[Timing], name: str) -> Floats:
        """Start and end of the spans of that name, by rank, step and span."""
        mine = [[ends for span, *ends in step.spans if span == name] for step in steps]
        return np.array(self._peers.all_gather(mine))


def _loads(alone: QueuedCosts, load_s: float) -> list[tuple[int, int]]:
    """Three sizes to send during the backward pass, each with a count that takes about `load_s`."""
    costs = list(zip(alone.sizes_bytes, alone.times_s, strict=True))
    fitting = [cost for cost in costs if LEAST_QUEUED * cost[1] <= load_s] or costs[:1]
    chosen = dict([fitting[0], fitting[len(fitting) * 2 // 3], fitting[-1]])
    return [
        (size, min(max(round(load_s / each_s), LEAST_QUEUED), MOST_QUEUED))
        for size, each_s in chosen.items()
    ]
