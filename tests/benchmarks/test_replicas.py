from types import SimpleNamespace

import pytest
import torch

from commbench.benchmarks.steps.replicas import replica_problem

ONE_RANK = SimpleNamespace(all_gather=lambda value: [value])


@pytest.mark.parametrize(
    ("value", "frozen", "is_diverged"),
    [("inf", (), True), ("inf", ("w",), False), ("nan", ("w",), True), ("1", (), False)],
)
def test_only_a_frozen_weight_may_be_infinite(value, frozen, is_diverged):
    problem = replica_problem([("w", torch.tensor([float(value)]))], frozen, ONE_RANK)
    assert problem == ("training diverged: w is not finite" if is_diverged else None)
