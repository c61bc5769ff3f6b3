"""Medians, their intervals, and paired comparisons."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import special

from commbench.core.results import Floats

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
    """The median, with a distribution-free 95% interval from order statistics."""
    ordered = np.sort(samples)
    count = len(ordered)
    tails = special.bdtr(np.arange(count // 2), count, 0.5)
    depth = int(np.count_nonzero(tails <= ERROR_RATE / 2))
    value = float(np.median(ordered))
    if depth == 0:
        return Estimate(value)
    return Estimate(value, float(ordered[depth - 1]), float(ordered[-depth]))


@dataclass(frozen=True)
class Variance:
    """The variance of an estimate, and its degrees of freedom."""

    variance: float
    degrees_of_freedom: float

    def __add__(self, other: Variance) -> Variance:
        """The variance of the difference of two independent estimates (Welch-Satterthwaite)."""
        variance = self.variance + other.variance
        denominator = (
            self.variance**2 / self.degrees_of_freedom
            + other.variance**2 / other.degrees_of_freedom
        )
        return Variance(variance, variance**2 / denominator if denominator else np.inf)

    def margin(self, error_rate: float) -> float:
        return float(
            np.sqrt(self.variance) * special.stdtrit(self.degrees_of_freedom, 1 - error_rate / 2)
        )


def _trimmed(values: Floats) -> Floats:
    cut = int(TRIMMED_SHARE * len(values))
    return np.sort(values)[cut : len(values) - cut]


def trimmed_variance(values: Floats) -> Variance:
    """The variance of the 20% trimmed mean of two or more values (Tukey-McLaughlin)."""
    kept = _trimmed(values)
    winsorized = np.clip(values, kept[0], kept[-1])
    variance = winsorized.var() * len(values) / (len(kept) * (len(kept) - 1))
    return Variance(float(variance), len(kept) - 1)


def trimmed_mean(differences: Floats, comparisons: int = 1) -> Estimate:
    """The 20% trimmed mean with its interval.

    Six rounds of a slow step are too few for a sign test once it allows for several
    `comparisons` (Bonferroni). Trimming keeps one disturbed round from deciding the answer.
    """
    value = float(_trimmed(differences).mean())
    if len(differences) < MIN_PAIRS:
        return Estimate(value)
    margin = trimmed_variance(differences).margin(ERROR_RATE / comparisons)
    return Estimate(value, value - margin, value + margin)
