"""Compares the times of a sweep's cases round by round, so that drift cancels."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import combinations

import numpy as np

from commbench.analysis.overlap import slowest
from commbench.analysis.statistics import (
    ERROR_RATE,
    MIN_DEGREES,
    Estimate,
    Variance,
    moderated,
    trimmed_mean,
    trimmed_variance,
)
from commbench.core.results import CaseResult, Floats

# The noise is estimated from the pairs among at most this many cases.
MAX_POOLED_CASES = 12


def are_paired(one: CaseResult, other: CaseResult) -> bool:
    """Whether the two were timed in the same rounds."""
    if one.group != other.group or not (one.samples and other.samples):
        return False
    return bool(one.samples["time_s"].shape == other.samples["time_s"].shape)


class Ratios:
    """The 20% trimmed mean of log ratios, which keeps a disturbed round from deciding."""

    def __init__(self, candidates: Sequence[CaseResult]) -> None:
        self._candidates = candidates
        self._log_times = cache(_log_times)
        self._variance = cache(self._own_variance)

    def slowdown(self, slow: CaseResult, fast: CaseResult) -> Estimate | None:
        """The fraction more time that `slow` takes. None unless the two are paired."""
        if not are_paired(slow, fast):
            return None
        ratio = trimmed_mean(self._log_times(slow) - self._log_times(fast))
        if (variance := self._shared_variance(slow, fast)) is None:
            return Estimate(math.expm1(ratio))
        # The best of many looks good by chance, so the lower end allows for their number
        # (Bonferroni). Choosing the best cannot make another look closer to it.
        below = variance.margin(ERROR_RATE / max(len(self._candidates) - 1, 1))
        ends = ratio, ratio - below, ratio + variance.margin(ERROR_RATE)
        return Estimate(*(math.expm1(min(end, 50)) for end in ends))

    def saved(self, old: CaseResult, new: CaseResult) -> Estimate | None:
        """The fraction of `old`'s time that `new` saves."""
        if (slowdown := self.slowdown(old, new)) is None:
            return None
        lo, hi = (None if end is None else _as_saving(end) for end in (slowdown.lo, slowdown.hi))
        return Estimate(_as_saving(slowdown.value), lo, hi)

    def _shared_variance(self, one: CaseResult, other: CaseResult) -> Variance | None:
        if len(self._log_times(one)) < 2:
            return None
        cases = [case for case in self._candidates if are_paired(case, one)][:MAX_POOLED_CASES]
        own = self._variance(one, other)
        pairs = [self._variance(*pair) for pair in combinations(cases, 2)]
        variance = moderated(own, pairs, len(cases) - 1) if len(cases) > 2 else own
        is_enough = variance.degrees_of_freedom >= MIN_DEGREES or len(self._log_times(one)) >= 5
        return variance if is_enough else None

    def _own_variance(self, one: CaseResult, other: CaseResult) -> Variance:
        return trimmed_variance(self._log_times(one) - self._log_times(other))


def _log_times(result: CaseResult) -> Floats:
    return np.log(slowest(result.samples, "time_s"))


def _as_saving(slowdown: float) -> float:
    return 1 - 1 / max(1 + slowdown, 1e-9)
