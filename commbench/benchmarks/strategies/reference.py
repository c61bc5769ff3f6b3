"""Compares a strategy's first step with the same step of the unsharded model."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from commbench.benchmarks.strategies.spec import StrategyCase
from commbench.benchmarks.strategies.strategy import Gradients, Strategy
from commbench.worker.peers import Peers

# Relative errors. Leaving one rank's gradient out of an average causes a far larger one.
FULL_TOLERANCE, HALF_TOLERANCE = 0.01, 0.15


class Reference:
    def __init__(self, kind: type[Strategy[Any]], case: StrategyCase, peers: Peers) -> None:
        whole = kind.load_unsharded(case, peers)
        self._seed = kind.replica_of(case, peers)
        self._tolerance = tolerance_of(case, whole.model)
        self.params = sum(weight.numel() for weight in whole.model.parameters())
        self._seed_rng()
        self._loss = 0.0
        for loss in kind.plain_losses(case, peers, whole):
            self._loss += loss.item()
            if kind.trains(case):
                loss.backward()
        self._gradients: dict[str, torch.Tensor] = {}
        if not kind.trains(case):
            return
        has_batch = self._seed is not None
        share = has_batch / sum(peers.all_gather(has_batch))
        for name, weight in whole.model.named_parameters():
            if weight.requires_grad:
                mine = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
                weight.grad = None
                self._gradients[name] = mine.float().mul_(share)
                dist.all_reduce(self._gradients[name])

    def first_step_problem(self, strategy: Strategy[Any]) -> str | None:
        """Runs the strategy's first step, and returns the first mismatch."""
        tolerance, expected = self._tolerance, self._gradients
        self._seed_rng()
        loss = strategy.forward_backward(lambda name: None)
        problems = []
        if loss is not None and not math.isclose(loss.item(), self._loss, rel_tol=tolerance / 10):
            problems.append(f"the loss is {loss.item():.6g}, and {self._loss:.6g} on one device")
        problems += gradient_problems(
            strategy.gradients(expected), expected, tolerance, "that on one device"
        )
        strategy.update(True, lambda name: None)
        return next(iter(problems), None)

    def _seed_rng(self) -> None:
        """So that dropout drops the same values in both steps."""
        torch.manual_seed(self._seed or 0)


def tolerance_of(case: StrategyCase, model: nn.Module) -> float:
    has_halves = any(weight.itemsize < 4 for weight in model.parameters())
    return HALF_TOLERANCE if has_halves or case.precision != "float32" else FULL_TOLERANCE


def gradient_problems(
    pairs: Gradients, everything: Mapping[str, torch.Tensor], tolerance: float, whose: str
) -> Iterator[str]:
    # A gradient that should be zero is only rounding error, so the others' norms set its scale.
    norms = [float(one.norm()) for one in everything.values()]
    least = 0.01 * math.hypot(*norms) / math.sqrt(len(norms) or 1)
    for name, found, expected in pairs:
        error = float((found.to_dense() - expected).norm()) / max(
            float(expected.norm()), least, 1e-30
        )
        if not error <= tolerance:
            yield f"the gradient of {name} differs by {error:.0%} from {whose}"
