"""Builds a model and takes one step with it, to tell the planner what it is like."""

from __future__ import annotations

import time
from collections.abc import Callable

import psutil
import torch

from commbench.spec.errors import UsageError
from commbench.spec.events import Event, Inspected, Progress
from commbench.spec.models import ModelProfile
from commbench.spec.plan import Inspection
from commbench.worker.clock import clock_for
from commbench.worker.models import load_trainable
from commbench.worker.peers import Peers


def inspect_model(task: Inspection, peers: Peers, emit: Callable[[Event], None]) -> None:
    emit(Progress("being built", 0.0))
    trainable = load_trainable(task.name, task.batch, task.seq, 0, peers.device)
    weights = dict(trainable.model.named_parameters())
    trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
    if not sum(weight.numel() for weight in trained.values()):
        raise UsageError("it has no parameter that needs a gradient, so DDP would send nothing.")

    emit(Progress("taking a step", 0.5))
    trainable.model.zero_grad()
    started, before_bytes = time.monotonic(), _used_bytes(peers.device)
    loss = trainable.loss(trainable.model, task.precision)
    held_bytes = max(_used_bytes(peers.device) - before_bytes, 0)
    _check_loss(loss)
    loss.backward()
    clock_for(peers.device).drain()
    step_s = time.monotonic() - started

    gradients = {name: weight.grad for name, weight in trained.items() if weight.grad is not None}
    if not gradients:
        raise UsageError("its loss depends on none of the model's parameters.")
    if sparse := [name for name, gradient in gradients.items() if gradient.is_sparse]:
        raise UsageError(
            f"{sparse[0]} has a sparse gradient, which DDP sends outside its buckets and "
            "commbench cannot time. Build it with sparse=False."
        )
    dtypes = {str(weight.dtype).removeprefix("torch.") for weight in trained.values()}
    profile = ModelProfile(
        weight_bytes=sum(weight.nbytes for weight in weights.values()),
        gradient_bytes=sum(weight.nbytes for weight in trained.values()),
        dtype="+".join(sorted(dtypes)),
        batch=trainable.batch,
        seq=trainable.seq,
        # The backward pass needs room of its own beside what the forward pass left.
        activation_bytes=3 * held_bytes // (2 * trainable.batch),
        sample_s=step_s / trainable.batch,
        unused_tensors=len(trained) - len(gradients),
    )
    emit(Inspected(profile))


def _used_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return int(psutil.Process().memory_info().rss)


def _check_loss(loss: object) -> None:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(type(loss))
        raise UsageError(f"the loss must be a tensor with one element, not {found}.")
    if not loss.requires_grad:
        raise UsageError("its loss has no gradient; is it detached, or made under no_grad?")
    if not loss.isfinite():
        raise UsageError(f"its first loss is {loss.item()}, so its steps would not be real ones.")
