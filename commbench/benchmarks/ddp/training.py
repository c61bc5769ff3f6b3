"""One optimizer step of a model under DistributedDataParallel."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from commbench.benchmarks.ddp.spec import DdpCase
from commbench.benchmarks.steps.optimizers import optimizers
from commbench.worker.device import device_of
from commbench.worker.models import load_trainable
from commbench.worker.peers import Peers
from commbench.worker.workload import Marks


class Trainer:
    """Holds the one model that all caps wrap. A wrapper sends only in the steps that it ran."""

    def __init__(self, case: DdpCase, peers: Peers) -> None:
        self._case = case
        self._device = peers.device
        # Ranks start apart and see different data, so only working communication makes them agree.
        self._trainable = load_trainable(case.model, case.batch, case.seq, peers.rank, peers.device)
        self.model = self._trainable.model
        self.trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._optimizers = optimizers(case.optimizer, [self.trained])
        self.model.zero_grad()
        if device_of(peers.device).is_gpu:
            # A batch that is too large shows now, while all ranks can still agree to skip.
            self._trainable.loss(self.model, case.precision).backward()
            self.model.zero_grad()

    def wrap(self, case: DdpCase) -> DistributedDataParallel:
        cap = case.bucket_cap_mb
        caps: dict[str, Any] = {"bucket_cap_mb": cap}
        if isinstance(cap, tuple):
            caps = {"bucket_cap_mb_list": list(cap)}
        return DistributedDataParallel(
            self.model,
            device_ids=[self._device] if device_of(self._device).is_gpu else None,
            find_unused_parameters=case.find_unused,
            gradient_as_bucket_view=case.bucket_view,
            static_graph=case.static_graph,
            **caps,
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
        # DDP broadcasts buffers if the step *before* was synchronised. Left alone, that
        # transfer would move from the full step into the one with communication off.
        wrapper.require_forward_param_sync = sync
        for left in reversed(range(passes)):
            with nullcontext() if sync and not left else wrapper.no_sync():
                loss = self._trainable.loss(wrapper, self._case.precision)
                end_phase("forward")
                (loss / passes if passes > 1 else loss).backward()
                end_phase("backward")
        optimizer = self._optimizers[sync and learn]
        optimizer.step()
        # Setting the gradients to None would undo the bucket views. And a search for unused
        # parameters remembers each one used since its own last step, and fails if one has none.
        optimizer.zero_grad(set_to_none=not (self._case.bucket_view or self._case.find_unused))
        end_phase("optimizer")
