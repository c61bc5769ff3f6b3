"""Holds a strategy's first step against the same step of the plain model."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist

from commbench.benchmarks.strategies.spec import StrategyCase
from commbench.benchmarks.strategies.strategy import Strategy
from commbench.worker.peers import Peers

# Shares of the right value. A rank's gradient that is left out of an average is off by far more.
FULL_TOLERANCE, HALF_TOLERANCE = 0.01, 0.15


class Reference:
    def __init__(self, kind: type[Strategy[Any]], case: StrategyCase, peers: Peers) -> None:
        whole = kind.load_whole(case, peers)
        self._seed = kind.replica_of(case, peers)
        self._is_exact = case.precision == "float32" and "16" not in str(case.dtype)
        self.params = sum(weight.numel() for weight in whole.model.parameters())
        self._seed_rng()
        loss = kind.plain_loss(case, whole)
        self._loss = loss.item()
        self._gradients: dict[str, torch.Tensor] = {}
        if not kind.trains(case):
            return
        loss.backward()
        has_batch = self._seed is not None
        share = has_batch / sum(peers.all_gather(has_batch))
        for name, weight in whole.model.named_parameters():
            if weight.requires_grad:
                mine = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
                weight.grad = None
                self._gradients[name] = mine.float().mul_(share)
                dist.all_reduce(self._gradients[name])

    def first_step_problem(self, strategy: Strategy[Any]) -> str | None:
        """Takes the strategy's first step."""
        tolerance = FULL_TOLERANCE if self._is_exact else HALF_TOLERANCE
        self._seed_rng()
        loss = strategy.find_gradients(lambda name: None)
        problems = []
        if loss is not None and not math.isclose(loss.item(), self._loss, rel_tol=tolerance / 10):
            problems.append(f"the loss is {loss.item():.6g}, and {self._loss:.6g} on one device")
        # A gradient that should be zero is all rounding error, so it is held against the others.
        norms = [float(one.norm()) for one in self._gradients.values()]
        least = 0.01 * math.hypot(*norms) / math.sqrt(len(norms) or 1)
        for name, found, right in strategy.gradients(self._gradients):
            error = float((found.to_dense() - right).norm()) / max(
                float(right.norm()), least, 1e-30
            )
            if not error <= tolerance:
                problems.append(f"the gradient of {name} is {error:.0%} off that on one device")
        strategy.update(True, lambda name: None)
        return next(iter(problems), None)

    def _seed_rng(self) -> None:
        """So that dropout drops the same values in both steps."""
        torch.manual_seed(self._seed or 0)
