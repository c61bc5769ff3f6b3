"""The interface that a parallelism strategy implements to be checked and timed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Generic, Self

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from commbench.benchmarks.steps.optimizers import optimizers
from commbench.benchmarks.steps.replicas import frozen_names
from commbench.benchmarks.strategies.spec import OwnStrategy
from commbench.benchmarks.strategies.transfers import NoComm
from commbench.core.device import CPU
from commbench.core.grouping import group_by
from commbench.worker.models import load_trainable
from commbench.worker.models.trainable import Trainable
from commbench.worker.peers import Peers

# Ends the phase of the step that has the given name.
EndPhase = Callable[[str], None]
# A tensor's name, this rank's gradient for it or for its shard, and the expected gradient.
Gradients = Iterator[tuple[str, torch.Tensor, torch.Tensor]]
# Each is backpropagated before the next is computed.
Losses = Iterator[torch.Tensor]


class Strategy(ABC, Generic[OwnStrategy]):
    """One case on one rank. Every method is called by all ranks together."""

    # How many steps after the first are not yet in steady state.
    settling_steps = 0
    has_timeline = False

    def __init__(self, case: OwnStrategy, peers: Peers) -> None:
        self.case = case
        self.peers = peers
        self._weights: dict[str, nn.Parameter] = {}

    @classmethod
    def replica_of(cls, case: OwnStrategy, peers: Peers) -> int | None:
        """Which part of the global batch a rank works on, if any."""
        return peers.rank

    @classmethod
    def trains(cls, case: OwnStrategy) -> bool:
        return True

    @classmethod
    def without_whole(cls, case: OwnStrategy, peers: Peers) -> tuple[Self, str | None, int]:
        """For a case with `can_skip_whole`: the strategy, its first step's problem, its size."""
        raise NotImplementedError

    @classmethod
    def load_unsharded(cls, case: OwnStrategy, peers: Peers) -> Trainable:
        """The plain model with rank 0's weights, and this rank's batch."""
        replica = cls.replica_of(case, peers) or 0
        whole = load_trainable(
            case.model, case.batch, case.seq, replica, peers.device, case.adaptation
        )
        return broadcast_weights(whole)

    @classmethod
    def plain_losses(cls, case: OwnStrategy, peers: Peers, whole: Trainable) -> Losses:
        """The parts of the loss on one device, at the precision that this strategy computes in."""
        yield whole.loss(whole.model, case.precision)

    @abstractmethod
    def forward_backward(self, end_phase: EndPhase) -> torch.Tensor | None:
        """The forward and backward passes. Returns the loss, on a rank that knows it."""

    def train(self, weights: Mapping[str, nn.Parameter]) -> None:
        """Sets the weights that this rank updates, under their names in the unsharded model."""
        self._weights = dict(weights)
        # An optimizer's fused calls take tensors of a single mesh.
        trained = (weight for weight in weights.values() if weight.requires_grad)
        by_mesh = group_by(trained, lambda weight: getattr(weight, "device_mesh", None))
        self._optimizers = optimizers(self.case.optimizer, list(by_mesh.values()))

    def update(self, learn: bool, end_phase: EndPhase) -> None:
        self._optimizers[learn].step()
        self._optimizers[learn].zero_grad()
        end_phase("optimizer")

    def step(self, end_phase: EndPhase = lambda name: None, *, learn: bool = True) -> None:
        self.forward_backward(end_phase)
        self.update(learn, end_phase)

    @contextmanager
    def without_comm(self, no_comm: NoComm) -> Iterator[None]:
        """Restores the weights afterward: the gradients may be NaN, and 0 x NaN is not 0."""
        weights = [weight.detach() for weight in self._weights.values() if weight.requires_grad]
        kept = [weight.clone() for weight in weights]
        with no_comm.active():
            yield
        for weight, values in zip(weights, kept, strict=True):
            weight.copy_(values)

    def gradients(self, expected: Mapping[str, torch.Tensor]) -> Gradients:
        """Called between `forward_backward` and `update`, with the whole model's gradients."""
        for name, weight in self._weights.items():
            if name in expected:
                found = torch.zeros_like(weight) if weight.grad is None else weight.grad
                yield name, self._whole(found), expected[name]

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Ranks that yield the same name must have the same values."""
        return ((name, self._whole(weight)) for name, weight in self._weights.items())

    @property
    def frozen(self) -> set[str]:
        return frozen_names(self._weights.items())

    def transfers_alone(self) -> Callable[[], None] | None:
        """Override this if the step's transfers cannot be replayed one after the other."""
        return None

    def _whole(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach().to(self.peers.device)
        if not isinstance(tensor, DTensor):
            return tensor
        if self.peers.backend_name == "gloo":
            # The all-gather that DTensor uses crashes in Gloo on a GPU's tensors.
            tensor = _on_cpu(tensor)
        return tensor.full_tensor().to(self.peers.device)


def _on_cpu(tensor: DTensor) -> DTensor:
    mesh = tensor.device_mesh
    groups, names = mesh.get_all_groups(), mesh.mesh_dim_names
    cpu_mesh = DeviceMesh.from_group(groups, CPU, mesh.mesh, mesh_dim_names=names)
    local, placements = tensor.to_local().cpu(), tensor.placements
    return DTensor.from_local(
        local, cpu_mesh, placements, shape=tensor.shape, stride=tensor.stride()
    )


def broadcast_weights(whole: Trainable) -> Trainable:
    for tensor in (*whole.model.parameters(), *whole.model.buffers()):
        dist.broadcast(tensor.detach(), 0)
    return whole


def device_mesh(peers: Peers, **sizes: int) -> DeviceMesh:
    """Adjacent ranks differ along the last dimension."""
    ranks = torch.arange(peers.size).view(*sizes.values())
    groups = [
        peers.new_group(ranks.movedim(dimension, -1).reshape(-1, size).tolist()).handle
        for dimension, size in enumerate(sizes.values())
    ]
    return DeviceMesh.from_group(groups, peers.device.type, ranks, mesh_dim_names=tuple(sizes))
