"""One optimizer step of a model under DistributedDataParallel."""

from contextlib import nullcontext
from inspect import signature
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from commbench.benchmarks.ddp.spec import DdpCase
from commbench.benchmarks.steps.optimizers import optimizers
from commbench.worker.device import device_of
from commbench.worker.models import load_trainable
from commbench.worker.peers import Peers
from commbench.worker.workload import Marks


class Trainer:
    """Holds the one model that the DDP wrappers of a sweep share."""

    def __init__(self, case: DdpCase, peers: Peers) -> None:
        self._case = case
        self._device = peers.device
        self._is_synced = False
        # Ranks get different weights and data, so they agree only if communication works.
        self._trainable = load_trainable(
            case.model, case.batch, case.seq, peers.rank, peers.device, case.adaptation
        )
        self.model = self._trainable.model
        self.trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._optimizers = optimizers(case.optimizer, [self.trained])
        self.model.zero_grad()
        if device_of(peers.device).is_gpu:
            # Runs out of memory now if the batch is too large, while all ranks can still skip it.
            self._trainable.loss(self.model, case.precision).backward()
            self.model.zero_grad()

    def wrap(self, case: DdpCase) -> DistributedDataParallel:
        cap = case.bucket_cap_mb
        more: dict[str, Any] = {"bucket_cap_mb": cap}
        if isinstance(cap, tuple):
            more = {"bucket_cap_mb_list": list(cap)}
        # The first wrapper has broadcast the weights already.
        if self._is_synced and "init_sync" in signature(DistributedDataParallel).parameters:
            more["init_sync"] = False
        self._is_synced = True
        return DistributedDataParallel(
            self.model,
            device_ids=[self._device] if device_of(self._device).is_gpu else None,
            find_unused_parameters=case.find_unused,
            gradient_as_bucket_view=case.bucket_view,
            static_graph=case.static_graph,
            **more,
        )

    def step(
        self,
        wrapper: DistributedDataParallel,
        marks: Marks | None = None,
        *,
        sync: bool = True,
        learn: bool = True,
        passes: int | None = None,
    ) -> None:
        end_phase = marks.end_phase if marks else lambda name: None
        passes = passes or self._case.accumulate
        # DDP broadcasts buffers if the *previous* step was synchronized. By default, that transfer
        # would move from the full step into the step with communication off.
        wrapper.require_forward_param_sync = sync
        for left in reversed(range(passes)):
            with nullcontext() if sync and not left else wrapper.no_sync():
                loss = self._trainable.loss(wrapper, self._case.precision)
                end_phase("forward")
                (loss / passes if passes > 1 else loss).backward()
                end_phase("backward")
        optimizer = self._optimizers[sync and learn]
        optimizer.step()
        # Setting the gradients to None would undo the bucket views. Also, find_unused_parameters
        # remembers each parameter used since the wrapper's last step, and fails if one has no grad.
        keeps_gradients = wrapper.gradient_as_bucket_view or self._case.find_unused
        optimizer.zero_grad(set_to_none=not keeps_gradients)
        end_phase("optimizer")
