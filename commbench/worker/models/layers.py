"""Finds a model's repeated layers, and lets them recompute their activations."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The members with weights of the ModuleList or Sequential that has most weights."""
    lists = [one for one in model.modules() if isinstance(one, nn.ModuleList | nn.Sequential)]
    largest = max(lists, key=lambda one: weight_bytes([one]), default=nn.ModuleList())
    layers = [layer for layer in largest.children() if weight_bytes([layer])]
    # A list that only holds other lists has no forward pass to hook.
    return [] if any(isinstance(layer, nn.ModuleList) for layer in layers) else layers


def weight_bytes(modules: Iterable[nn.Module]) -> int:
    return sum(weight.nbytes for module in modules for weight in module.parameters())


def recompute(layers: Iterable[nn.Module]) -> None:
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
