"""A training step under PyTorch's DistributedDataParallel, for each bucket cap."""

# No `from __future__ import annotations` here: DDP checks a hook's annotations as objects.

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from commbench.spec.plan import Case
from commbench.spec.results import TRANSFER_SPAN, Facts
from commbench.worker.clock import Marks
from commbench.worker.headroom import release_freed_memory
from commbench.worker.models import build_model, loss_of, random_batch
from commbench.worker.peers import Peers
from commbench.worker.steps.replicas import replica_problem
from commbench.worker.workload import Action, Stopwatch, Workload

# Low, so that the one batch is not learned by heart and gradients keep their usual size.
LEARNING_RATE = 1e-4


class DdpBenchmark:
    """All caps wrap one model. A wrapper acts only on the steps whose forward pass it ran."""

    def __init__(self, cases: Sequence[Case], peers: Peers) -> None:
        case = cases[0]
        self._cases = cases
        self._peers = peers
        # Ranks start apart and see different data, so only working communication makes them agree.
        self._model = build_model(str(case.model), seed=peers.rank).to(peers.device)
        batch = random_batch(str(case.model), case.batch or 1, case.seq, seed=peers.rank)
        self._inputs, self._targets = (tensor.to(peers.device) for tensor in batch)
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=LEARNING_RATE)
        self._precision = getattr(torch, str(case.precision))
        self._wrappers: list[DistributedDataParallel] = []
        params = sum(parameter.numel() for parameter in self._model.parameters())
        self._scratch = torch.zeros(params, device=peers.device)
        if peers.device.type == "cuda":
            # A batch that is too large shows now, while all ranks can still agree to skip.
            self._train(self._model, None, learning_rate=0.0)

    def connect(self, progress: Callable[[float], None]) -> None:
        device_ids = [self._peers.device] if self._peers.device.type == "cuda" else None
        for index, case in enumerate(self._cases):
            wrapper = DistributedDataParallel(
                self._model, device_ids=device_ids, bucket_cap_mb=case.bucket_cap_mb
            )
            self._wrappers.append(wrapper)
            # The first step uses one bucket, and shows the order in which gradients get ready.
            self._step(wrapper)
            progress((index + 0.5) / len(self._cases))
            # The next forward pass would do this itself, but only after logging the old layout.
            wrapper.reducer._rebuild_buckets()
            self._step(wrapper)
            progress((index + 1) / len(self._cases))

    def workloads(self, stopwatch: Stopwatch) -> list[Workload]:
        # With communication off the cap plays no part, so one action serves them all.
        compute_only = Action(partial(self._step, self._wrappers[0], sync=False))
        # Like the constructor's own, each broadcast gets fresh memory for its flat copy.
        extras = {"broadcast_s": Action(self._broadcast_state, release_freed_memory)}
        verify = cache(partial(replica_problem, self._model, self._peers))
        workloads = []
        for wrapper in self._wrappers:
            logged = wrapper._get_ddp_logging_data()["rebuilt_bucket_sizes"]
            bucket_bytes = tuple(map(int, logged.split(",")))
            lengths = [size // self._scratch.element_size() for size in bucket_bytes]
            workloads.append(
                Workload(
                    Action(partial(self._step, wrapper)),
                    verify,
                    compute_only,
                    comm_only=Action(partial(_reduce_buckets, self._scratch.split(lengths))),
                    extras=extras,
                    instrument=partial(self._instrument, wrapper),
                    facts=Facts(params=len(self._scratch), bucket_bytes=bucket_bytes),
                )
            )
        return workloads

    def _step(
        self, wrapper: DistributedDataParallel, marks: Marks | None = None, sync: bool = True
    ) -> None:
        # DDP broadcasts buffers if the step *before* was synchronised. Left alone, that
        # transfer would move from the full step into the one with communication off.
        wrapper.require_forward_param_sync = sync
        with nullcontext() if sync else wrapper.no_sync():
            # A rate of 0 costs the same work, and keeps unshared gradients out of the replicas.
            self._train(wrapper, marks, LEARNING_RATE if sync else 0.0)

    def _train(self, model: nn.Module, marks: Marks | None, learning_rate: float) -> None:
        end_phase = marks.end_phase if marks else lambda name: None
        mixed = self._precision != torch.float32
        with torch.autocast(self._peers.device.type, self._precision) if mixed else nullcontext():
            loss = loss_of(model(self._inputs), self._targets)
        end_phase("forward")
        loss.backward()
        end_phase("backward")
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        end_phase("optimizer")

    def _broadcast_state(self, marks: Marks) -> None:
        """The call with which DDP's constructor hands out rank 0's parameters and buffers."""
        wrapper = self._wrappers[0]
        # Sending the parameters themselves would repair replicas that differ, before the check.
        lengths = [parameter.numel() for parameter in self._model.parameters()]
        tensors = [*self._scratch.split(lengths), *self._model.buffers()]
        dist._broadcast_coalesced(wrapper.process_group, tensors, wrapper.broadcast_bucket_size, 0)

    def _instrument(self, wrapper: DistributedDataParallel) -> Action:
        # The hook must not refer to `self`: C++ holds it, where no collector sees the cycle,
        # and the model with all its buckets would never be freed.
        ranks = self._peers.size
        current: list[Marks] = []

        def traced_allreduce(
            state: None, bucket: dist.GradBucket
        ) -> torch.futures.Future[torch.Tensor]:
            gradients = bucket.buffer().div_(ranks)
            end_span = current[-1].begin(TRANSFER_SPAN)

            def arrived(future: torch.futures.Future[list[torch.Tensor]]) -> torch.Tensor:
                end_span()
                return future.value()[0]

            future: torch.futures.Future[list[torch.Tensor]]
            future = dist.all_reduce(gradients, async_op=True).get_future()
            return future.then(arrived)

        def step(marks: Marks) -> None:
            current[:] = [marks]
            self._step(wrapper, marks)

        wrapper.register_comm_hook(None, traced_allreduce)
        return Action(step)


def _reduce_buckets(buckets: Sequence[torch.Tensor], marks: Marks) -> None:
    for handle in [dist.all_reduce(bucket, async_op=True) for bucket in buckets]:
        handle.wait()
