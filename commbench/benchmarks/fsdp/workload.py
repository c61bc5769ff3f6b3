"""A step under `fully_shard`: each group of layers is gathered for its passes, then resharded."""

from dataclasses import replace
from functools import partial

import torch
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.utils._pytree import tree_map_only

from commbench.benchmarks.fsdp.spec import FsdpCase
from commbench.benchmarks.strategies.strategy import EndPhase, Losses, Strategy, device_mesh
from commbench.benchmarks.strategies.workload import run_strategy
from commbench.worker.device import device_of
from commbench.worker.models.layers import layers_of, recompute
from commbench.worker.models.trainable import Trainable
from commbench.worker.peers import Peers


class FullySharded(Strategy[FsdpCase]):
    def __init__(self, case: FsdpCase, peers: Peers) -> None:
        super().__init__(case, peers)
        self._trainable = self.load_unsharded(case, peers)
        model, size = self._trainable.model, case.shard_size or peers.size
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
        for start in range(0, len(layers), count):
            shard(layers[start : start + count], reshard_after_forward=case.zero == 3)
        # The backward pass needs the remaining parameters first, so they stay gathered.
        shard(model, reshard_after_forward=False)
        self.train(dict(model.named_parameters()))

    @classmethod
    def plain_losses(cls, case: FsdpCase, peers: Peers, whole: Trainable) -> Losses:
        if dtype := _half_type(case):

            def cast(tensor: torch.Tensor) -> torch.Tensor:
                return tensor.to(dtype) if tensor.is_floating_point() else tensor

            for weight in whole.model.parameters():
                weight.data = cast(weight.data)
            _cast_buffers(whole.model, case)
            args, kwargs = tree_map_only(torch.Tensor, cast, (whole.args, whole.kwargs))
            whole = replace(whole, args=args, kwargs=kwargs)
        yield whole.loss(whole.model, "float32")

    def forward_backward(self, end_phase: EndPhase) -> torch.Tensor:
        # FSDP casts the weights itself, so there is no autocast.
        loss = self._trainable.loss(self._trainable.model, "float32")
        end_phase("forward")
        loss.backward()
        end_phase("backward")
        return loss.detach()


def _half_type(case: FsdpCase) -> torch.dtype | None:
    return None if case.precision == "float32" else getattr(torch, case.precision)


def _cast_buffers(model: torch.nn.Module, case: FsdpCase) -> None:
    """FSDP does not cast buffers, and a batch norm's statistics must match its weights' dtype."""
    for buffer in model.buffers():
        if buffer.is_floating_point():
            buffer.data = buffer.data.to(_half_type(case) or buffer.dtype)


run = partial(run_strategy, FullySharded)
