"""Test data that depends on rank and position, and stays exact in any order of reduction."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray

from commbench.core.collective import DTYPES

# A prime, so that data shifted by any common chunk size does not match itself.
PERIOD = 65521
# Ranks that take part at one position of a product, as far as the type holds 3 to that power.
MAX_FACTORS = 4
# Ranks that take part at one position of an average; this bounds its rounding error.
MAX_AVERAGED = 8

_REDUCTIONS = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


@dataclass(frozen=True)
class Pattern:
    """A periodic sequence of values, any slice of which can be written or checked."""

    # Two periods, so that one period from any offset is a plain slice.
    tile: torch.Tensor
    tolerance: float = 0.0

    def writer(self, target: torch.Tensor, offset: int = 0) -> Callable[[], None]:
        """Slices in advance, so that a timed write includes only the copies."""
        blocks = [pair for pair in self._blocks(target, offset) if pair[0].numel()]

        def write() -> None:
            for block, values in blocks:
                block.copy_(values)

        return write

    def mismatch(self, found: torch.Tensor, offset: int = 0) -> str | None:
        for block, values in self._blocks(found, offset):
            if torch.equal(block, values.expand_as(block)):
                continue
            # Written so that NaN counts as wrong.
            fine = (block.double() - values.double()).abs() <= self.tolerance * values.double()
            if not fine.all():
                index = int(fine.flatten().to(torch.uint8).argmin())
                return (
                    f"element {block.storage_offset() + index} is {block.flatten()[index].item()}, "
                    f"expected {values[index % len(values)].item()}"
                )
        return None

    def _blocks(
        self, flat: torch.Tensor, offset: int
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        period = self.tile[offset % PERIOD :][:PERIOD]
        whole = len(flat) // PERIOD * PERIOD
        if whole:
            # Bounds the temporaries of a comparison.
            for rows in flat[:whole].view(-1, PERIOD).split(64):
                yield rows, period
        yield flat[whole:], period[: len(flat) - whole]


@dataclass(frozen=True)
class CheckData:
    dtype: str
    op: str | None
    ranks: int
    device: torch.device
    # Gives each group of ranks different data, so that traffic between groups is detected.
    seed: int = 0

    @property
    def torch_dtype(self) -> torch.dtype:
        return cast(torch.dtype, getattr(torch, DTYPES[self.dtype].torch_name or self.dtype))

    def sent_by(self, rank: int) -> Pattern:
        return _sent_by(self, rank)

    def reduced(self) -> Pattern:
        return _reduced(self)

    def values(self, rank: int) -> NDArray[np.int64]:
        """One period of what `rank` sends. With many ranks, only some take part at a position."""
        limit = min(DTYPES[self.dtype].exact_limit, 2**24)
        if self.op == "prod":
            taking_part, least, most, neutral = min(MAX_FACTORS, int(math.log(limit, 3))), 2, 3, 1
        elif self.op in ("sum", "avg"):
            taking_part = min(self.ranks, MAX_AVERAGED if self.op == "avg" else limit // 8)
            least, most, neutral = 1, limit // taking_part, 0
        else:
            taking_part, least, most, neutral = self.ranks, 1, limit, 0
        values = np.random.default_rng((rank, self.seed)).integers(
            least, most, PERIOD, endpoint=True
        )
        takes_part = (np.arange(PERIOD) * taking_part + rank) % self.ranks < taking_part
        return np.where(takes_part, values, neutral)

    def _tile(self, values: NDArray[np.int64]) -> torch.Tensor:
        return torch.from_numpy(values).repeat(2).to(self.device, self.torch_dtype)


@lru_cache(maxsize=64)
def _sent_by(data: CheckData, rank: int) -> Pattern:
    return Pattern(data._tile(data.values(rank)))


@lru_cache(maxsize=1)
def _reduced(data: CheckData) -> Pattern:
    # Computed in NumPy, independently of the library under test.
    tile = data._tile(reduce(_REDUCTIONS[data.op or "sum"], map(data.values, range(data.ranks))))
    if data.op != "avg":
        return Pattern(tile)
    # Dividing by a power of two is exact. Otherwise libraries round at different steps.
    exact = data.ranks.bit_count() == 1
    roundings = min(data.ranks, MAX_AVERAGED) + 2
    return Pattern(tile / data.ranks, 0.0 if exact else roundings * torch.finfo(tile.dtype).eps / 2)
