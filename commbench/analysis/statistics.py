"""Medians, their intervals, and paired comparisons."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import special

from commbench.spec.results import Floats

ERROR_RATE = 0.05
MIN_PAIRS = 5
TRIMMED_SHARE = 0.2


@dataclass(frozen=True)
class Estimate:
    value: float
    lo: float | None = None
    hi: float | None = None

    @property
    def width(self) -> float:
        return np.inf if self.lo is None or self.hi is None else self.hi - self.lo

    @property
    def surely_positive(self) -> bool:
        return self.lo is not None and self.lo > 0


def median(samples: Floats) -> Estimate:
    """The median, between the two order statistics that hold it with at least 95% confidence."""
    ordered = np.sort(samples)
    count = len(ordered)
    tails = special.bdtr(np.arange(count // 2), count, 0.5)
    depth = int(np.count_nonzero(tails <= ERROR_RATE / 2))
    value = float(np.median(ordered))
    if depth == 0:
        return Estimate(value)
    return Estimate(value, float(ordered[depth - 1]), float(ordered[-depth]))


def trimmed_mean(differences: Floats, comparisons: int = 1) -> Estimate:
    """The 20% trimmed mean with its Tukey-McLaughlin interval.

    Six rounds of a slow step are too few for a sign test once it allows for several
    `comparisons` (Bonferroni). Trimming keeps one disturbed round from deciding the answer.
    """
    ordered = np.sort(differences)
    count = len(ordered)
    cut = int(TRIMMED_SHARE * count)
    kept = ordered[cut : count - cut]
    value = float(kept.mean())
    if count < MIN_PAIRS:
        return Estimate(value)
    winsorized = np.clip(ordered, kept[0], kept[-1])
    error = np.sqrt(winsorized.var() * count / (len(kept) * (len(kept) - 1)))
    margin = float(error * special.stdtrit(len(kept) - 1, 1 - ERROR_RATE / 2 / comparisons))
    return Estimate(value, value - margin, value + margin)
