"""A training step under PyTorch's DistributedDataParallel, for each bucket cap."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
import torch.distributed as dist
from torch import nn

from commbench.benchmarks.ddp import hooks
from commbench.benchmarks.ddp.hooks import Reduce
from commbench.benchmarks.ddp.spec import DdpCase, DdpFacts
from commbench.benchmarks.ddp.tracing import Tracer
from commbench.benchmarks.ddp.training import Trainer
from commbench.benchmarks.steps.live_memory import peak_bytes
from commbench.benchmarks.steps.replicas import frozen_names, replica_problem
from commbench.benchmarks.steps.spec import Traffic
from commbench.core.plan import Group
from commbench.core.units import NATIVE
from commbench.tuning.buckets import Gradient, power_sgd_rank, wire_messages
from commbench.worker.compiling import compilation_clock, compile_apart, eager
from commbench.worker.device import device_of
from commbench.worker.peers import Peers
from commbench.worker.rank_runner import RankRunner
from commbench.worker.workload import Action, Marks, Stopwatch, Workload, Workloads

# A byte buffer can be viewed as any dtype at a multiple of this offset.
ALIGNMENT_BYTES = 16


def run(runner: RankRunner, groups: Sequence[Group]) -> None:
    runner.run_groups(DdpWorkloads, groups)


class Wrapped:
    """The trainer's model wrapped in DDP with one case's buckets, warmed up and ready to time."""

    def __init__(self, trainer: Trainer, case: DdpCase, reduce: Reduce | None, learn: bool) -> None:
        self._trainer = trainer
        self._learn = learn
        self._views: list[torch.Tensor | None] | None = None
        self._finds_unused = case.find_unused
        self._restore_gradients()
        self.ddp = trainer.wrap(case)
        if reduce is not None:
            hooks.register(self.ddp, reduce)
        self._is_compiled = case.compile
        if case.compile:
            compile_apart(self.ddp)
        # DDP records the order in which gradients become ready in the first step (with a static
        # graph, the second), and the next step uses the rebuilt buckets.
        steps = 3 if case.static_graph else 2
        if power_sgd_rank(case.compress):
            steps = max(steps, hooks.POWER_SGD_PLAIN_STEPS + 1)
        spent_s = compilation_clock(case.compile)
        for _ in range(steps):
            # A static graph cannot begin under no_sync.
            trainer.step(self.ddp, learn=learn, passes=1)
        self.compile_s = spent_s()
        if case.bucket_view:
            self._views = [weight.grad for weight in trainer.trained]

    def buckets(self) -> list[list[Gradient]]:
        """The buckets that DDP really uses, in the order in which it sends them."""
        settled = self.ddp.reducer._get_zeros_like_grad_buckets()
        return [list(map(_gradient_of, bucket.parameters())) for bucket in settled]

    def peak_bytes(self, device: torch.device) -> int:
        self._restore_gradients()
        with eager(self._is_compiled):
            return peak_bytes(partial(self._trainer.step, self.ddp, learn=self._learn), device)

    def step(self, sync: bool = True, before: Callable[[Marks], None] | None = None) -> Action:
        def step(marks: Marks) -> None:
            if before:
                before(marks)
            self._trainer.step(self.ddp, marks, sync=sync, learn=self._learn)

        return Action(step, self._restore_gradients)

    def _restore_gradients(self) -> None:
        """Leaves the gradients as this wrapper's last step did, in case another has run since."""
        if self._views is None and not self._finds_unused:
            self._trainer.model.zero_grad()
        elif self._views is not None:
            for weight, view in zip(self._trainer.trained, self._views, strict=True):
                if view is not None:
                    weight.grad = view


@dataclass(frozen=True)
class _Cap:
    case: DdpCase
    wrapped: Wrapped
    tracer: Tracer
    # The tensors that it passes to all-reduce.
    messages: list[Gradient]
    facts: DdpFacts


class DdpWorkloads(Workloads):
    def __init__(self, cases: Sequence[DdpCase], peers: Peers) -> None:
        self._cases = cases
        self._peers = peers
        self._trainer = Trainer(cases[0], peers)
        self._settled: dict[DdpCase, _Cap] = {}
        self._peaks: dict[Hashable, tuple[int, ...]] = {}
        weights = list(self._trainer.model.parameters())
        # Each tensor can become three of PowerSGD's messages.
        room_bytes = sum(weight.nbytes + 3 * ALIGNMENT_BYTES for weight in weights)
        self._scratch = torch.empty(room_bytes, dtype=torch.uint8, device=peers.device)

    def switch_to(self, cases: Sequence[DdpCase]) -> bool:
        self._cases, wanted = cases, set(map(_on_any_link, cases))
        self._settled = {key: cap for key, cap in self._settled.items() if key in wanted}
        return True

    @property
    def _caps(self) -> list[_Cap]:
        return [self._settled[_on_any_link(case)] for case in self._cases]

    def connect(self, progress: Callable[[float], None]) -> None:
        for done, case in enumerate(map(_on_any_link, self._cases), start=1):
            if case not in self._settled:
                self._settled[case] = self._settle(case)
            progress(done / len(self._cases))
        # Reading a layout copies its buckets for a moment, so these pages are touched only now.
        self._scratch.zero_()

    def build(self, stopwatch: Stopwatch) -> list[Workload]:
        weights = list(self._trainer.model.named_parameters())
        overlap = self._cases[0].measures_overlap
        # With communication off, the cap affects only a compiled graph. Other caps share an action.
        shared = self._caps[0].wrapped.step(sync=False)

        def compute_only(cap: _Cap) -> Action:
            return cap.wrapped.step(sync=False) if cap.case.compile else shared

        # As in DDP's constructor, each broadcast allocates new memory for its flat copy.
        release = device_of(self._peers.device).release_freed_memory
        extras = {"broadcast_s": Action(self._broadcast_state, prepare=release)}
        replicas = cache(partial(replica_problem, weights, frozen_names(weights), self._peers))
        return [
            Workload(
                cap.wrapped.step(),
                partial(self._problem, cap.tracer, replicas),
                compute_only(cap) if self._cases[0].measures_exposure else None,
                Action(partial(reduce_all, self._scratch_views(cap.messages))) if overlap else None,
                extras if overlap else {},
                instrumented=_instrumented(cap),
                facts=cap.facts,
            )
            for cap in self._caps
        ]

    def _settle(self, case: DdpCase) -> _Cap:
        peers, tracer, hook = self._peers, Tracer(), None
        # A hook adds overhead, so a step is timed without one unless it compresses.
        if case.compressed:
            hook = tracer.traced(hooks.reduction(case.compress, peers.backend_name))
        wrapped = Wrapped(self._trainer, case, hook, learn=True)
        buckets = wrapped.buckets()
        messages = [one for bucket in buckets for one in wire_messages(bucket, case.compress)]
        wire_bytes = sum(one.size_bytes for one in messages)
        sent_bytes = round(wire_bytes * case.bus_factor(peers.size))
        facts = DdpFacts(
            params=sum(weight.numel() for weight in self._trainer.model.parameters()),
            bucket_bytes=tuple(sum(one.size_bytes for one in bucket) for bucket in buckets),
            wire_bytes=wire_bytes,
            compile_s=wrapped.compile_s,
            traffic=(Traffic("allreduce", len(messages), sent_bytes),),
        )
        if case.measures_overlap:
            # Buckets add up to the same size under every cap. Only compression's buffers differ.
            key = case if case.compressed else case.sweep_key()
            if key not in self._peaks:
                self._peaks[key] = tuple(peers.all_gather(wrapped.peak_bytes(peers.device)))
            facts = replace(facts, memory_bytes=self._peaks[key])
        return _Cap(case, wrapped, tracer, messages, facts)

    def _problem(self, tracer: Tracer, replicas: Callable[[], str | None]) -> str | None:
        if any(self._peers.all_gather(replicas())):
            return replicas()
        return "DDP sent no gradients" if tracer.saw_none else None

    def _scratch_views(self, wanted: Sequence[Gradient]) -> list[torch.Tensor]:
        """Tensors of zeros with these sizes and types, side by side in the scratch buffer."""
        tensors, offset = [], 0
        for one in wanted:
            room = self._scratch[offset : offset + one.size_bytes]
            tensors.append(room.view(getattr(torch, one.dtype)))
            offset += -(-one.size_bytes // ALIGNMENT_BYTES) * ALIGNMENT_BYTES
        return tensors

    def _broadcast_state(self, marks: Marks) -> None:
        """The call with which DDP's constructor broadcasts rank 0's parameters and buffers."""
        ddp, model = self._caps[0].wrapped.ddp, self._trainer.model
        # Sending the parameters themselves would repair replicas that differ, before the check.
        tensors = [
            *self._scratch_views(list(map(_gradient_of, model.parameters()))),
            *model.buffers(),
        ]
        dist._broadcast_coalesced(ddp.process_group, tensors, ddp.broadcast_bucket_size, 0)


def _on_any_link(case: DdpCase) -> DdpCase:
    return replace(case, link=NATIVE)


def _instrumented(cap: _Cap) -> Action:
    sizes = () if cap.case.compressed else cap.facts.transfer_bytes
    step = cap.wrapped.step(before=cap.tracer.begin)
    return replace(step, within=partial(cap.tracer.around_step, sizes))


def _gradient_of(weight: nn.Parameter | torch.Tensor) -> Gradient:
    return Gradient(tuple(weight.shape), str(weight.dtype).removeprefix("torch."), weight.itemsize)


def reduce_all(tensors: Sequence[torch.Tensor], marks: Marks) -> None:
    for handle in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
        handle.wait()
