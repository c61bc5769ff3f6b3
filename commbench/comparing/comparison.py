"""Decides whether a case got slower between two measurements, given their noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from commbench.analysis.launches import launch_variance
from commbench.analysis.statistics import ERROR_RATE, TRIMMED_SHARE, Estimate, Variance
from commbench.comparing.entries import LEAST_LAUNCHES, Entry, JobEntry
from commbench.comparing.log_noise import Noise, log_noise

Change = Literal["faster", "slower", "same", "unclear"]

ENOUGH_LAUNCHES = 10
ADVISED_LAUNCHES = (LEAST_LAUNCHES, 10, 15, 20, 30, 50, 100)


@dataclass(frozen=True)
class Comparison:
    base: Entry
    new: Entry
    # New time / base time. This and the verdict are None unless both sides have a time.
    ratio: Estimate | None = None
    verdict: Change | None = None
    spread_assumed: bool = False
    # For an unclear verdict: the launches per side that would settle it, if 100 or fewer would.
    launches_needed: int | None = None
    # Of the log of the ratio, if this were the only case compared.
    own_margin: float = 0.0

    @property
    def has_log(self) -> bool:
        return self.base.run.is_imported or self.new.run.is_imported

    @property
    def takes_launches(self) -> bool:
        """Whether --launches could narrow its interval."""
        return self.base.takes_launches and self.new.takes_launches

    @property
    def broke(self) -> bool:
        before, now = self.base.status, self.new.status
        return (
            (now == "wrong" and before != "wrong")
            or (now == "failed" and before in ("ok", "skipped"))
            or (before == "ok" and self.new.was_cut_short)
        )

    @property
    def is_regression(self) -> bool:
        return self.broke or (self.decides and self.verdict == "slower")

    @property
    def decides(self) -> bool:
        return self.new.decides

    @property
    def median_ratio(self) -> float:
        return (self.new.median_s or 1) / (self.base.median_s or 1)


def compare(pairs: Sequence[tuple[Entry, Entry]], threshold: float) -> list[Comparison]:
    timed = [all(entry.time_s for entry in pair) for pair in pairs]
    # Bonferroni correction: of many cases, some would look slower by chance.
    # A job's ranks step together, so they count once.
    tests = {
        (base.run, new.run) if isinstance(new, JobEntry) else (base, new)
        for (base, new), has_times in zip(pairs, timed, strict=True)
        if has_times and new.decides
    }
    error_rate = ERROR_RATE / max(len(tests), 1)
    noise, limit = log_noise(pairs), math.log1p(threshold)
    return [
        _compare(*pair, limit, error_rate, noise.get(pair[1])) if has_times else Comparison(*pair)
        for pair, has_times in zip(pairs, timed, strict=True)
    ]


def _compare(
    base: Entry, new: Entry, limit: float, error_rate: float, noise: Noise | None
) -> Comparison:
    if base.identity == new.identity:
        return Comparison(base, new, Estimate(1.0, 1.0, 1.0), "same")
    change = math.log((new.time_s or 1) / (base.time_s or 1))
    counts = [len(entry.launch_times()) for entry in (base, new)]
    options = []
    if min(counts) > 1:
        variances = [launch_variance(entry.launch_times()) for entry in (base, new)]
        options.append((variances[0] + variances[1], False))
    if min(counts) < ENOUGH_LAUNCHES:
        # With few launches, the estimated variance can give a wider interval than the assumed one.
        options.append((base.assumed_variance() + new.assumed_variance(), True))
    total, assumed = min(options, key=lambda option: option[0].margin(error_rate))
    low, high = change - total.margin(error_rate), change + total.margin(error_rate)
    own_margin = total.margin(ERROR_RATE)
    if noise:
        seen, shared = (Variance(one**2, math.inf) for one in (noise.observed, noise.assumed))
        margin = max(seen.margin(error_rate), shared.margin(ERROR_RATE))
        own = seen.margin(ERROR_RATE), shared.margin(ERROR_RATE), abs(noise.odd_change)
        own_margin = min(own_margin, max(own))
        # The interval covers both this case's change and that of the sizes around it.
        ends = change, noise.nearby_change, noise.nearby_change - noise.odd_change
        low, high = max(low, min(ends) - margin), min(high, max(ends) + margin)
    ratio, verdict = Estimate(*map(math.exp, (change, low, high))), verdict_of(low, high, limit)
    compared = Comparison(base, new, ratio, verdict, assumed, None, own_margin)
    if verdict != "unclear" or not compared.takes_launches:
        return compared
    needed: int | None = ADVISED_LAUNCHES[0]
    if min(counts) > 1:
        # The variance of a single launch, summed over both sides.
        variance = sum(count * one.variance for count, one in zip(counts, variances, strict=True))
        settling = (
            count
            for count in ADVISED_LAUNCHES
            if count > min(counts)
            for margin in [_expected_variance(variance, count).margin(error_rate)]
            if verdict_of(change - margin, change + margin, limit) != "unclear"
        )
        needed = next(settling, None)
    return replace(compared, launches_needed=needed)


def _expected_variance(launch_variance: float, launches: int) -> Variance:
    kept = launches - 2 * int(TRIMMED_SHARE * launches)
    return Variance(launch_variance / launches, 2 * (kept - 1))


def verdict_of(low: float, high: float, limit: float) -> Change:
    """All are logs of ratios."""
    if low > limit or high < -limit:
        return "slower" if low > 0 else "faster"
    return "same" if -limit <= low and high <= limit else "unclear"
