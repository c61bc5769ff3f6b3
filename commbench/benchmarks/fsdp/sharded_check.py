"""Checks FSDP's first step where the whole model does not fit on one device.

Each tensor is reduced to one number per row, so that all of them fit. What each layer computes with
must be its shards put together, and a shard's gradient the mean of the ranks' own gradients.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from commbench.benchmarks.strategies.reference import gradient_problems, tolerance_of
from commbench.benchmarks.strategies.strategy import Strategy


def first_step_problem(strategy: Strategy[Any], model: nn.Module) -> str | None:
    """Runs the first step, and returns the first mismatch."""
    names = {weight: name for name, weight in model.named_parameters()}
    gathered: dict[str, torch.Tensor] = {}
    gradients: dict[str, torch.Tensor] = {}

    def add_gradient(name: str, gradient: torch.Tensor) -> None:
        gradients[name] = gradients.get(name, 0) + _by_row(gradient)

    def observe(own: Mapping[str, str], module: nn.Module, inputs: object) -> None:
        for key, name in own.items():
            if name not in gathered:
                gathered[name] = _by_row(weight := getattr(module, key))
                if weight.requires_grad:
                    hooks.enter_context(weight.register_hook(partial(add_gradient, name)))

    with ExitStack() as hooks:
        for module in model.modules():
            if own := {key: names[one] for key, one in module.named_parameters(recurse=False)}:
                hooks.enter_context(module.register_forward_pre_hook(partial(observe, own)))
        loss = strategy.forward_backward(lambda name: None)
    for name in sorted(gradients):
        dist.all_reduce(gradients[name].div_(strategy.peers.size))
    tolerance = tolerance_of(strategy.case, model)
    weights = (
        (name, _by_row(one), gathered[name]) for name, one in strategy.weights() if name in gathered
    )
    problems = [
        *([] if loss is None or loss.isfinite() else [f"the loss is {loss.item()}"]),
        *_weight_problems(weights, tolerance),
        *gradient_problems(
            ((name, _by_row(found), rows) for name, found, rows in strategy.gradients(gradients)),
            gradients,
            tolerance,
            "the mean of the ranks' own",
        ),
    ]
    strategy.update(True, lambda name: None)
    return next(iter(problems), None)


def _weight_problems(
    weights: Iterator[tuple[str, torch.Tensor, torch.Tensor]], tolerance: float
) -> Iterator[str]:
    for name, sharded, gathered in weights:
        if not (sharded - gathered).norm() <= tolerance * sharded.norm():
            yield f"the gathered {name} differs from its shards"


def _by_row(tensor: torch.Tensor) -> torch.Tensor:
    rows = tensor.detach().reshape(len(tensor), -1)
    # Plain sums could cancel, as they do after a norm.
    factors = torch.arange(rows.shape[1], device=rows.device).cos()
    return torch.cat([part.float() @ factors for part in rows.split(1024)])
