"""Medians, their intervals, and paired comparisons."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy  # It loads scipy.special on first use, which saves some commands 0.2 s.

from commbench.core.results import Floats

ERROR_RATE = 0.05
TRIMMED_SHARE = 0.2
# With fewer degrees of freedom, a variance is too uncertain for an interval.
MIN_DEGREES = 3
# The cases' noise is similar, not equal, so the other cases count as no more than this.
MAX_BORROWED_DEGREES = 12
# From here on, a case's own order statistics give an interval as narrow, and assume less.
POOLED_BELOW_ROUNDS = 20
# The ratio of the two standard errors, for normal noise.
MEDIAN_OVER_TRIMMED = 1.17
# The range of six independent medians is a 95% interval. Neighboring blocks are not independent, so
# there are more of them where each still gets a few samples.
MIN_BLOCKS, MAX_BLOCKS, BLOCK_SAMPLES = 6, 12, 5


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
    tails = scipy.special.bdtr(np.arange(count // 2), count, 0.5)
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
        quantile = scipy.special.stdtrit(self.degrees_of_freedom, 1 - error_rate / 2)
        return float(np.sqrt(self.variance) * quantile)


def _trimmed(values: Floats) -> Floats:
    cut = int(TRIMMED_SHARE * len(values))
    return np.sort(values)[cut : len(values) - cut]


def trimmed_variance(values: Floats) -> Variance:
    """The variance of the 20% trimmed mean of two or more values (Tukey-McLaughlin)."""
    kept = _trimmed(values)
    winsorized = np.clip(values, kept[0], kept[-1])
    variance = winsorized.var() * len(values) / (len(kept) * (len(kept) - 1))
    return Variance(float(variance), len(kept) - 1)


def moderated(own: Variance, all_cases: Sequence[Variance], independent: int) -> Variance:
    """`own`, pulled toward the mean variance of the cases that had the same rounds (Smyth 2004).

    Noise is mostly the machine's, so a few rounds of several cases say more about it than those of
    one. With more rounds, a case's own variance prevails. `independent` is how many of `all_cases`
    carry separate information.
    """
    shared = float(np.mean([one.variance for one in all_cases]))
    borrowed = min((independent - 1) * own.degrees_of_freedom, MAX_BORROWED_DEGREES)
    # `shared` includes `own`, so at most it replaces it.
    weight = min(
        borrowed
        * independent
        / max(independent - 1, 1)
        / (total := borrowed + own.degrees_of_freedom),
        1,
    )
    return Variance(weight * shared + (1 - weight) * own.variance, total)


def median_among(samples: Floats, others: Sequence[Floats]) -> Estimate:
    """The median of a few rounds, with an interval that uses the noise of `others` too."""
    if not others or not 1 < len(samples) < POOLED_BELOW_ROUNDS:
        return median(samples)
    own, *_ = variances = list(map(trimmed_variance, (samples, *others)))
    variance, value = moderated(own, variances, len(variances)), float(np.median(samples))
    if variance.degrees_of_freedom < MIN_DEGREES:
        return median(samples)
    margin = MEDIAN_OVER_TRIMMED * variance.margin(ERROR_RATE)
    return Estimate(value, value - margin, value + margin)


def median_over_time(samples: Floats) -> Estimate:
    """The median, with an interval that also spans the medians of consecutive blocks of samples.

    A machine has slow and fast periods, so neighboring samples are not independent.
    """
    whole = median(samples)
    if whole.lo is None or whole.hi is None:
        return whole
    count = min(max(len(samples) // BLOCK_SAMPLES, MIN_BLOCKS), MAX_BLOCKS)
    blocks = [float(np.median(block)) for block in np.array_split(samples, count)]
    return Estimate(whole.value, min(whole.lo, *blocks), max(whole.hi, *blocks))


def trimmed_mean(values: Floats) -> float:
    return float(_trimmed(values).mean())
