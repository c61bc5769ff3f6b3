"""One optimizer step of a model under DistributedDataParallel."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from commbench.core.plan import Case
from commbench.worker.clock import Marks
from commbench.worker.models import load_trainable
from commbench.worker.peers import Peers

# Low, so that the one batch is not learned by heart and gradients keep their usual size.
LEARNING_RATE = 1e-4


class Trainer:
    """Holds the one model that all caps wrap. A wrapper sends only in the steps that it ran."""

    def __init__(self, case: Case, peers: Peers) -> None:
        self._case = case
        self._device = peers.device
        # Ranks start apart and see different data, so only working communication makes them agree.
        self._trainable = load_trainable(
            str(case.model), case.batch, case.seq, peers.rank, peers.device
        )
        self.model = self._trainable.model
        self.trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._optimizers = optimizers(str(case.optimizer), [self.trained])
        self.model.zero_grad()
        if peers.device.type == "cuda":
            # A batch that is too large shows now, while all ranks can still agree to skip.
            self._trainable.loss(self.model, str(case.precision)).backward()
            self.model.zero_grad()

    def wrap(self, case: Case) -> DistributedDataParallel:
        cap = case.bucket_cap_mb
        caps: dict[str, Any] = {"bucket_cap_mb": cap}
        if isinstance(cap, tuple):
            caps = {"bucket_cap_mb_list": list(cap)}
        return DistributedDataParallel(
            self.model,
            device_ids=[self._device] if self._device.type == "cuda" else None,
            find_unused_parameters=bool(case.find_unused),
            gradient_as_bucket_view=bool(case.bucket_view),
            static_graph=bool(case.static_graph),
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
        passes = passes or self._case.accumulate or 1
        # DDP broadcasts buffers if the step *before* was synchronised. Left alone, that
        # transfer would move from the full step into the one with communication off.
        wrapper.require_forward_param_sync = sync
        for left in reversed(range(passes)):
            with nullcontext() if sync and not left else wrapper.no_sync():
                loss = self._trainable.loss(wrapper, str(self._case.precision))
                end_phase("forward")
                (loss / passes if passes > 1 else loss).backward()
                end_phase("backward")
        optimizer = self._optimizers[sync and learn]
        optimizer.step()
        # Setting the gradients to None would undo the bucket views. And a search for unused
        # parameters remembers each one used since its own last step, and fails if one has none.
        optimizer.zero_grad(set_to_none=not (self._case.bucket_view or self._case.find_unused))
        end_phase("optimizer")


def optimizers(
    name: str, groups: Sequence[Sequence[torch.Tensor]]
) -> dict[bool, torch.optim.Optimizer]:
    """One that learns, and one that does not, for the steps with communication off.

    A rate of 0 costs the same work, and keeps unshared gradients out of the replicas. With a
    state of its own, it keeps them out of the momentum too.
    """
    return {True: _optimizer(name, groups, LEARNING_RATE), False: _optimizer(name, groups, 0.0)}


def _optimizer(
    name: str, groups: Sequence[Sequence[torch.Tensor]], rate: float
) -> torch.optim.Optimizer:
    weights = [{"params": list(group)} for group in groups]
    if name in ("sgd", "momentum"):
        return torch.optim.SGD(weights, lr=rate, momentum=0.9 if name == "momentum" else 0.0)
    # Adam's usual epsilon is zero in float16.
    is_half = any(weight.dtype == torch.float16 for group in groups for weight in group)
    epsilon = 1e-4 if is_half else 1e-8
    return (torch.optim.Adam if name == "adam" else torch.optim.AdamW)(weights, rate, eps=epsilon)
