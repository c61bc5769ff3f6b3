"""A recommender that scores the dot products of pooled embeddings and dense features."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

from commbench.benchmarks.embedding.spec import DENSE_FEATURES, Recommender


def _network(widths: Sequence[int]) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class DenseNetwork(nn.Module):
    def __init__(self, shape: Recommender) -> None:
        super().__init__()
        self.bottom = _network(shape.bottom_widths)
        self.top = _network(shape.top_widths)
        count = shape.tables + 1
        rows, columns = torch.tril_indices(count, count, -1)
        # Not registered as a buffer, because DDP would broadcast it in every step.
        self._pairs = rows * count + columns

    def forward(self, features: torch.Tensor, pooled: torch.Tensor) -> torch.Tensor:
        self._pairs = self._pairs.to(features.device)
        own = self.bottom(features)
        vectors = torch.cat([own[:, None], pooled], dim=1)
        products = (vectors @ vectors.mT).flatten(1).index_select(1, self._pairs)
        scores: torch.Tensor = self.top(torch.cat([own, products], dim=1))
        return scores.squeeze(1)


class Dlrm(nn.Module):
    def __init__(self, shape: Recommender) -> None:
        super().__init__()
        size = shape.tables, shape.rows, shape.dim
        self.tables = nn.Parameter(torch.randn(size).mul_(shape.dim**-0.5))
        self.dense = DenseNetwork(shape)

    def forward(self, features: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """`ids` has a row number for each sample, table and lookup."""
        tables = torch.arange(len(self.tables), device=ids.device)[:, None]
        scores: torch.Tensor = self.dense(features, self.tables[tables, ids].sum(dim=2))
        return scores


def random_samples(
    shape: Recommender, batch: int, lookups: int, seed: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Dense features, row numbers, and whether each sample was clicked."""
    generator = torch.Generator().manual_seed(seed)
    return (
        torch.randn(batch, DENSE_FEATURES, generator=generator),
        torch.randint(shape.rows, (batch, shape.tables, lookups), generator=generator),
        torch.randint(2, (batch,), generator=generator).float(),
    )
