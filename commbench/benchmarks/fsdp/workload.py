"""A step under `fully_shard`: each group of layers is gathered for its passes, then resharded."""

from functools import partial
from typing import Self, cast

import torch
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor

from commbench.benchmarks.fsdp.sharded_check import first_step_problem
from commbench.benchmarks.fsdp.spec import FsdpCase
from commbench.benchmarks.strategies.strategy import EndPhase, Losses, Strategy, device_mesh
from commbench.benchmarks.strategies.workload import run_strategy
from commbench.core.device import CPU
from commbench.worker.compiling import compile_module, eager
from commbench.worker.device import device_of
from commbench.worker.models import load_trainable
from commbench.worker.models.layers import layers_of, recompute
from commbench.worker.models.trainable import Trainable
from commbench.worker.peers import Peers


class FullySharded(Strategy[FsdpCase]):
    def __init__(self, case: FsdpCase, peers: Peers, on_meta: Trainable | None = None) -> None:
        super().__init__(case, peers)
        self._trainable = on_meta or self.load_unsharded(case, peers)
        model, size = self._trainable.model, case.shards(peers.size)
        mesh = device_mesh(peers, replicate=peers.size // size, shard=size)
        offloaded = CPUOffloadPolicy(pin_memory=device_of(peers.device).is_gpu)
        shard = partial(
            fully_shard,
            mesh=mesh["shard"] if size == peers.size else mesh,
            mp_policy=MixedPrecisionPolicy(_half_type(case)),
            offload_policy=offloaded if case.offload else OffloadPolicy(),
        )
        _cast_buffers(model, case)
        layers, count = layers_of(model), case.layers_per_group
        if case.recompute == "full":
            recompute(layers)
        # As in torchtitan, layers are compiled one by one, and FSDP's hooks stay outside.
        for layer in layers if case.compile else ():
            compile_module(layer)
        for start in range(0, len(layers), count):
            shard(layers[start : start + count], reshard_after_forward=case.zero == 3)
        # The backward pass needs the remaining parameters first, so they stay gathered.
        shard(model, reshard_after_forward=False)
        if on_meta:
            _initialize(model, torch.device(CPU) if case.offload else peers.device, peers, size)
        self.train(dict(model.named_parameters()))

    @classmethod
    def without_whole(cls, case: FsdpCase, peers: Peers) -> tuple[Self, str | None, int]:
        shape = case.model, case.batch, case.seq
        made = load_trainable(*shape, peers.rank, peers.device, case.adaptation, on_meta=True)
        strategy = cls(case, peers, made)
        with eager(case.compile):
            problem = first_step_problem(strategy, made.model)
        return strategy, problem, sum(weight.numel() for weight in made.model.parameters())

    @classmethod
    def plain_losses(cls, case: FsdpCase, peers: Peers, whole: Trainable) -> Losses:
        if dtype := _half_type(case):
            for weight in (one for one in whole.model.parameters() if one.is_floating_point()):
                weight.data = weight.data.to(dtype)
            _cast_buffers(whole.model, case)
            whole = whole.with_inputs_in(dtype)
        for _ in range(case.passes):
            yield whole.loss(whole.model, "float32") / case.passes

    def forward_backward(self, end_phase: EndPhase) -> torch.Tensor:
        passes, losses = self.case.passes, []
        for _ in range(passes):
            # FSDP casts the weights itself, so there is no autocast.
            loss = self._trainable.loss(self._trainable.model, "float32")
            end_phase("forward")
            (loss / passes if passes > 1 else loss).backward()
            end_phase("backward")
            losses.append(loss.detach())
        return torch.stack(losses).mean() if passes > 1 else losses[0]


def _initialize(model: torch.nn.Module, device: torch.device, peers: Peers, shards: int) -> None:
    """Gives the shards memory, and values like those of a new transformer."""
    buffers = dict(model.named_buffers())
    model.to_empty(device=device)
    for name, buffer in model.named_buffers():
        buffer.data = buffers[name].to(peers.device)
    # Under hybrid sharding, the ranks with the same shard must get the same values.
    torch.manual_seed(peers.rank % shards)
    for name, weight in model.named_parameters():
        own = cast(DTensor, weight.detach()).to_local()
        if weight.ndim > 1:
            own.normal_(std=0.02)
        else:
            own.fill_(0 if name.endswith("bias") else 1)


def _half_type(case: FsdpCase) -> torch.dtype | None:
    return None if case.precision == "float32" else getattr(torch, case.precision)


def _cast_buffers(model: torch.nn.Module, case: FsdpCase) -> None:
    """FSDP does not cast buffers, and a batch norm's statistics must match its weights' dtype."""
    for buffer in model.buffers():
        if buffer.is_floating_point():
            buffer.data = buffer.data.to(_half_type(case) or buffer.dtype)


run = partial(run_strategy, FullySharded)
