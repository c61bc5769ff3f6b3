"""Builds a model and runs a few steps, to measure its size and speed for the planner."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from commbench.core.device import rough_speeds
from commbench.core.errors import UsageError
from commbench.core.models import ModelProfile, is_own_code, token_bytes
from commbench.core.plan import Inspection
from commbench.core.units import MIB
from commbench.launch.events import Event, Inspected, Progress
from commbench.text.numbers import format_bytes
from commbench.worker.device import device_of
from commbench.worker.models import load_trainable
from commbench.worker.models.decoder import Decoder
from commbench.worker.models.layers import layers_of, sharding_obstacle, weight_bytes
from commbench.worker.models.plans import splitting_of
from commbench.worker.models.trainable import Trainable
from commbench.worker.peers import Peers

# If steps are fast, more of them show whether the model always uses the same parameters.
MAX_STEPS, MORE_STEPS_S = 12, 1.0
SMALL_MODEL_BYTES = 64 * MIB


def inspect_model(task: Inspection, peers: Peers, emit: Callable[[Event], None]) -> None:
    emit(Progress("being built", 0.0))
    load = partial(
        load_trainable,
        task.name,
        task.batch,
        task.seq,
        device=peers.device,
        adaptation=task.adaptation,
    )
    if not is_own_code(task.name):
        estimate = _estimated(load(seed=0, on_meta=True), peers.device)
        needed = estimate.weight_bytes + estimate.gradient_bytes
        needed += estimate.batch * estimate.activation_bytes
        if not task.needs_step or needed > device_of(peers.device).free_bytes(peers.placement):
            emit(Inspected(estimate))
            return
    trainable = load(seed=0)
    sizes = _estimated(trainable, peers.device)

    emit(Progress("taking a step", 0.5))
    steps = [_step(trainable, task.precision, peers.device)]
    while len(steps) < MAX_STEPS and sum(step.time_s for step in steps) < MORE_STEPS_S:
        steps.append(_step(trainable, task.precision, peers.device))
    first = steps[0]
    if not any(step.used for step in steps):
        raise UsageError("its loss depends on none of the model's parameters.")
    obstacle = first.static_graph_obstacle
    unshardable = sharding_obstacle(trainable.model)
    if len({step.used for step in steps}) > 1:
        obstacle = "the model uses different parameters from step to step."
        unshardable = (
            "it uses other parameters in some steps, so ranks would gather different layers"
        )
    used = [step.used for step in steps]
    # A second copy of a large model may not fit, and most use all of their parameters.
    if sizes.weight_bytes < SMALL_MODEL_BYTES or used[0] != _trained_names(trainable):
        used += _used_by_others(task, load, trainable, peers.device)
    if len(set(used)) > 1 and not unshardable:
        unshardable = (
            "its ranks' batches use different parameters, as in a mixture of experts, so they "
            "would reduce different gradients. Have every expert take part, if only with no tokens"
        )
    notes = list(trainable.notes)
    if first.outside_bytes:
        notes.append(
            f"The loss has {format_bytes(first.outside_bytes)} of trainable parameters outside "
            "the model. DDP does not send their gradients; put them in the model if it should."
        )
    profile = replace(
        sizes,
        # The backward pass needs memory in addition to the forward pass's activations.
        activation_bytes=3 * first.held_bytes // (2 * trainable.batch),
        sample_s=steps[-1].time_s / trainable.batch,
        unused_tensors=len(_trained_names(trainable)) - min(map(len, used)),
        static_graph_obstacle=obstacle,
        notes=tuple(notes),
        sharding_obstacle=unshardable,
    )
    emit(Inspected(profile))


def _trained_names(trainable: Trainable) -> set[str]:
    return {name for name, weight in trainable.model.named_parameters() if weight.requires_grad}


def _estimated(trainable: Trainable, device: torch.device) -> ModelProfile:
    """What is known without a step. Activations and time are those of a usual transformer."""
    model, tokens = trainable.model, trainable.seq or 1
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    if not sum(weight.numel() for weight in trained):
        raise UsageError("it has no parameter that needs a gradient, so DDP would send nothing.")
    layers, params = layers_of(model), sum(weight.numel() for weight in model.parameters())
    config = getattr(model, "config", None)
    width, words = (getattr(config, key, 0) for key in ("hidden_size", "vocab_size"))
    if isinstance(model, Decoder):
        width, words = model.shape.width, model.shape.vocabulary
    is_known = isinstance(width, int) and isinstance(words, int)
    dtypes = {str(weight.dtype).removeprefix("torch.") for weight in trained}
    return ModelProfile(
        weight_bytes=weight_bytes([model]),
        gradient_bytes=sum(weight.nbytes for weight in trained),
        dtype="+".join(sorted(dtypes)),
        batch=trainable.batch,
        seq=trainable.seq,
        activation_bytes=tokens * token_bytes(len(layers), width, words) if is_known else 0,
        sample_s=6 * params * tokens / rough_speeds(device.type)[1],
        sharding_obstacle=sharding_obstacle(model),
        layers=len(layers),
        layers_bytes=weight_bytes(layers),
        splitting=splitting_of(model),
    )


def _used_by_others(
    task: Inspection, load: Callable[..., Trainable], first: Trainable, device: torch.device
) -> Iterator[frozenset[str]]:
    """The parameters that other ranks' batches use, for as many ranks as are quick to try."""
    deadline = time.monotonic() + MORE_STEPS_S
    for seed in range(1, task.ranks):
        other = load(seed=seed)
        # Ranks start from rank 0's weights.
        for ours, theirs in zip(first.model.parameters(), other.model.parameters(), strict=False):
            theirs.data = ours.data
        yield _step(other, task.precision, device).used
        if time.monotonic() > deadline:
            return


@dataclass(frozen=True)
class _Step:
    time_s: float
    held_bytes: int
    # The parameters that got a gradient.
    used: frozenset[str]
    outside_bytes: int
    static_graph_obstacle: str | None


def _step(trainable: Trainable, precision: str, device: torch.device) -> _Step:
    model, obstacles = trainable.model, []
    model.zero_grad()
    started, before_bytes = time.monotonic(), device_of(device).used_bytes()

    def forward(*args: Any, **kwargs: Any) -> Any:
        output = model(*args, **kwargs)
        obstacles.append(_obstacle(output))
        return output

    loss = trainable.loss(forward, precision)
    held_bytes = max(device_of(device).used_bytes() - before_bytes, 0)
    _check_loss(loss)
    outside = _parameters_behind(loss) - set(model.parameters())
    loss.backward()
    device_of(device).synchronize()
    gradients = {name: w.grad for name, w in model.named_parameters() if w.grad is not None}
    if sparse := [name for name, gradient in gradients.items() if gradient.is_sparse]:
        raise UsageError(
            f"{sparse[0]} has a sparse gradient, which DDP sends outside its buckets and "
            "commbench cannot time. Build it with sparse=False."
        )
    outside_bytes = sum(weight.nbytes for weight in outside)
    time_s = time.monotonic() - started
    return _Step(time_s, held_bytes, frozenset(gradients), outside_bytes, obstacles[-1])


def _obstacle(output: object) -> str | None:
    if any(torch.is_tensor(leaf) and leaf.requires_grad for leaf in tree_leaves(output)):
        return None
    return (
        f"DDP finds no tensor in a {type(output).__name__}, and would then send no gradients at "
        "all. Return a tensor, a tuple or a dict."
    )


def _parameters_behind(loss: torch.Tensor) -> set[torch.Tensor]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    leaves = (getattr(node, "variable", None) for node in seen)
    return {leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)}


def _check_loss(loss: object) -> None:
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(type(loss))
        raise UsageError(f"the loss must be a tensor with one element, not {found}.")
    if not loss.requires_grad:
        raise UsageError("its loss has no gradient; is it detached, or made under no_grad?")
    if not loss.isfinite():
        raise UsageError(f"its first loss is {loss.item()}, so its steps would not be real ones.")
