"""The optimizers of a training step."""

from collections.abc import Sequence

import torch

# Optimizers import this on first use, which takes seconds. Here, forked ranks share the import.
import torch._dynamo

# Low, so that the one batch is not memorized and gradients keep their usual size.
LEARNING_RATE = 1e-4


def optimizers(
    name: str, groups: Sequence[Sequence[torch.Tensor]]
) -> dict[bool, torch.optim.Optimizer]:
    """One optimizer that updates the weights, and one for the steps with communication off.

    A learning rate of 0 does the same work, and keeps unreduced gradients out of the replicas. Its
    separate state keeps them out of the momentum too.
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
