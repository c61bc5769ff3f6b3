"""Decides whether a case got slower between two measurements, given their noise."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from commbench.analysis.launches import case_time, launch_times, launch_variance, log_variance
from commbench.analysis.log_noise import Noise, log_noise
from commbench.analysis.matching import Entry
from commbench.analysis.statistics import ERROR_RATE, TRIMMED_SHARE, Estimate, Variance
from commbench.analysis.summary import naming_keys, summarize_sweep
from commbench.core.results import Floats

Change = Literal["faster", "slower", "same", "unclear"]

# A few launches are not enough to estimate the variation between launches. This relative standard
# deviation is assumed for the part of the time that an emulated link does not determine.
ASSUMED_SPREAD, LEAST_ASSUMED_SPREAD = 0.15, 0.01
ENOUGH_LAUNCHES = 10
ADVISED_LAUNCHES = (5, 10, 15, 20, 30, 50, 100)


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
        return not (self.has_log or self.new.result.case.scope or self.new.result.case.picks_cases)

    @property
    def broke(self) -> bool:
        run, result = self.new.run, self.new.result
        # Ranks can also fail between two launches, when no case is running.
        cut_short = (
            run.outcome == "failed" and result.case.of_all_groups() not in run.finished_cases
        )
        if run.is_imported:
            # A failure in a log has no size, so it is attributed to the last case before it.
            stops = (two for two in pairwise(run.results) if two[1].status == "failed")
            cut_short = any(last.case == result.case for last, _ in stops)
        before = self.base.result.status
        return (
            (result.status == "wrong" and before != "wrong")
            or (result.status == "failed" and before in ("ok", "skipped"))
            or (cut_short and before == "ok")
        )

    @property
    def is_regression(self) -> bool:
        return self.broke or (self.decides and self.verdict == "slower")

    @property
    def decides(self) -> bool:
        return self.new.result.case.decides

    @property
    def median_ratio(self) -> float:
        """A job's time is the mean of its steps, which one stalled step can distort."""
        base, new = (_steps_s(entry) for entry in (self.base, self.new))
        if base is None or new is None:
            return self.ratio.value if self.ratio else 1.0
        return float(np.median(new) / np.median(base))


def compare(pairs: Sequence[tuple[Entry, Entry]], threshold: float) -> list[Comparison]:
    timed = [all(entry.result.has_times for entry in pair) for pair in pairs]
    # Bonferroni correction: of many cases, some would look slower by chance.
    # A job's ranks step together, so they count once.
    tests = {
        (base, new) if _steps_s(new) is None else (base.run, new.run)
        for (base, new), has_times in zip(pairs, timed, strict=True)
        if has_times and new.result.case.decides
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
    change = math.log(case_time(new.result).value / case_time(base.result).value)
    counts = [len(launch_times(entry.result)) for entry in (base, new)]
    options = []
    if min(counts) > 1:
        variances = [launch_variance(launch_times(entry.result)) for entry in (base, new)]
        options.append((variances[0] + variances[1], False))
    if min(counts) < ENOUGH_LAUNCHES:
        # With few launches, the estimated variance can give a wider interval than the assumed one.
        options.append((_assumed_variance(base) + _assumed_variance(new), True))
    total, assumed = min(options, key=lambda option: option[0].margin(error_rate))
    low, high = change - total.margin(error_rate), change + total.margin(error_rate)
    own_margin, is_job = total.margin(ERROR_RATE), bool(new.result.case.scope)
    if noise and not is_job:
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


def _steps_s(entry: Entry) -> Floats | None:
    is_of_steps = entry.result.case.step_spread(entry.run.world) is not None
    return entry.result.samples["time_s"][0] if is_of_steps else None


def _assumed_variance(entry: Entry) -> Variance:
    case, times, steps_s = entry.result.case, launch_times(entry.result), _steps_s(entry)
    if steps_s is not None and (count := len(steps_s)) > 1:
        scatter = Variance(float(steps_s.var(ddof=1) / steps_s.mean() ** 2 / count), count - 1)
        return scatter + Variance((case.step_spread(entry.run.world) or 0) ** 2, math.inf)
    wire_s = case.least_transfer_s(entry.run.world.world_size)
    # A transfer that is faster than the link's rate was not limited by it.
    unpaced_share = min(abs(1 - wire_s / case_time(entry.result).value), 1.0)
    spread = max(ASSUMED_SPREAD * unpaced_share, LEAST_ASSUMED_SPREAD)
    seen = launch_variance(times).variance if len(times) > 1 else log_variance(times[0])
    return Variance(spread**2 / len(times) + seen, math.inf)


def _expected_variance(launch_variance: float, launches: int) -> Variance:
    kept = launches - 2 * int(TRIMMED_SHARE * launches)
    return Variance(launch_variance / launches, 2 * (kept - 1))


def verdict_of(low: float, high: float, limit: float) -> Change:
    """All are logs of ratios."""
    if low > limit or high < -limit:
        return "slower" if low > 0 else "faster"
    return "same" if -limit <= low and high <= limit else "unclear"


def comparison_rows(
    comparisons: Sequence[Comparison], overall: Mapping[str, object]
) -> list[dict[str, Any]]:
    """The keys of `compare --format json`. Settings are the new side's; see `base_settings`."""
    rows, keys = [], naming_keys()
    for one in comparisons:
        base, new = (summarize_sweep(e.run, [e.result])[0].as_dict() for e in (one.base, one.new))
        row = {key: new[key] for key in keys}
        row["base_settings"] = {key: base[key] for key in row if base[key] != new[key]} or None
        for key in ("run_id", "status", "launches", "time_s", "busy_share"):
            row |= {f"base_{key}": base[key], f"new_{key}": new[key]}
        ratio = one.ratio
        rows.append(
            row
            | {
                "ratio": ratio and ratio.value,
                "ratio_lo": ratio and ratio.lo,
                "ratio_hi": ratio and ratio.hi,
                "verdict": one.verdict,
                "regression": one.is_regression,
                "spread_assumed": one.spread_assumed,
                "launches_needed": one.launches_needed,
                **overall,
            }
        )
    return rows
