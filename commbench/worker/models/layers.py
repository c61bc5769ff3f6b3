"""Finds a model's repeated layers, and lets them recompute their activations."""

from collections.abc import Iterable
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The children with parameters of the largest ModuleList or Sequential."""
    lists = [one for one in model.modules() if isinstance(one, nn.ModuleList | nn.Sequential)]
    largest = max(lists, key=lambda one: weight_bytes([one]), default=nn.ModuleList())
    layers = [layer for layer in largest.children() if weight_bytes([layer])]
    # A list of other lists has no forward pass to hook.
    return [] if any(isinstance(layer, nn.ModuleList) for layer in layers) else layers


def sharding_obstacle(model: nn.Module) -> str | None:
    """Why FSDP cannot take the model layer by layer, if so."""
    if not (layers := layers_of(model)):
        return "it has no layers in a ModuleList or a Sequential"
    if scalar := next((name for name, one in model.named_parameters() if not one.ndim), None):
        return f"{scalar} has no dimension to shard; give it the shape (1,)"
    if not all(weight.is_contiguous() for weight in model.parameters()):
        return "its weights are not contiguous, as under channels_last"
    names = {module: name for name, module in model.named_modules()}
    prefixes = [f"{names[layer]}." for layer in layers]
    owners: dict[nn.Parameter, str | None] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        owner = next(filter(name.startswith, prefixes), None)
        if owners.setdefault(weight, owner) != owner:
            return f"{name} is shared between a layer and another part of it"
    return None


def weight_bytes(modules: Iterable[nn.Module]) -> int:
    return sum(weight.nbytes for module in modules for weight in module.parameters())


def recompute(layers: Iterable[nn.Module]) -> None:
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
