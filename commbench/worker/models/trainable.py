"""A model with one batch and its loss: all that a training step needs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from commbench.core.errors import UsageError


@dataclass(frozen=True, eq=False)
class Trainable:
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    loss_fn: Callable[[Any], torch.Tensor]
    batch: int
    seq: int | None
    # Notes for the user on how the model was interpreted.
    notes: tuple[str, ...] = ()
    device_type: str = "cpu"

    def on(self, device: torch.device) -> Trainable:
        args, kwargs = tree_map_only(
            torch.Tensor, lambda tensor: tensor.to(device), (self.args, self.kwargs)
        )
        if not any(weight.is_meta for weight in self.model.parameters()):
            self.model.to(device)
        if isinstance(self.loss_fn, nn.Module):
            self.loss_fn.to(device)
        if any(map(nn.parameter.is_lazy, self.model.parameters())):
            # Lazy layers take their shapes from the first batch.
            self.model(*args, **kwargs)
        return replace(self, args=args, kwargs=kwargs, device_type=device.type)

    def with_inputs_like_weights(self) -> Trainable:
        return self.with_inputs_in(next(self.model.parameters()).dtype)

    def with_inputs_in(self, dtype: torch.dtype) -> Trainable:
        def cast(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(dtype) if tensor.is_floating_point() else tensor

        args, kwargs = tree_map_only(torch.Tensor, cast, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def loss(self, wrapped: Callable[..., Any], precision: str) -> torch.Tensor:
        """A forward pass through `wrapped`: the model, or a parallel wrapper around it."""
        with autocast(self.device_type, precision):
            return self.loss_fn(wrapped(*self.args, **self.kwargs))


def autocast(device_type: str, precision: str) -> AbstractContextManager[Any]:
    if precision == "float32":
        return nullcontext()
    return torch.autocast(device_type, getattr(torch, precision))


def own_loss(output: Any) -> torch.Tensor:
    """The output's `loss`, or else its mean magnitude, which cannot make training diverge."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(loss, torch.Tensor):
        return loss.mean()
    if isinstance(output, torch.Tensor) and output.ndim == 0:
        return output
    parts = [tensor.abs().mean().float() for tensor in tensors_in(output) if tensor.requires_grad]
    if not parts:
        raise UsageError(
            f"its output, a {type(output).__name__}, holds no tensor with a gradient. "
            "Return a loss_fn too."
        )
    return torch.stack(parts).sum()


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
