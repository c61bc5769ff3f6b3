"""Pools the launches of a case. Launches vary more than the rounds within one launch do."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from commbench.analysis.overlap import slowest
from commbench.analysis.statistics import (
    ERROR_RATE,
    Estimate,
    Variance,
    median,
    median_over_time,
    trimmed_variance,
)
from commbench.core.grouping import group_by
from commbench.core.results import CaseResult

_NORMAL_95 = 1.96


def pooled(results: Iterable[CaseResult]) -> list[CaseResult]:
    """One result per case. A failed launch stays separate, so that it does not hide the others."""
    by_case = group_by(results, lambda one: (one.case, one.status == "failed", one.broken_pair))
    return list(map(_pool, by_case.values()))


def _pool(launches: Sequence[CaseResult]) -> CaseResult:
    if len(launches) == 1:
        return launches[0]
    timed = [one for one in launches if one.has_times]
    if wrong := next((one for one in launches if one.status == "wrong"), None):
        return wrong
    if len(timed) < 2:
        return (timed or launches)[0]
    first = timed[0]
    shared = (name for name in first.samples if all(name in one.samples for one in timed))
    samples = {name: np.hstack([one.samples[name] for one in timed]) for name in shared}
    facts = first.facts
    # Each launch calibrates or measures these again.
    for name, pick in (("compute_flop", np.median), ("steal_share", max), ("clock_error_s", max)):
        if values := [value for one in timed if (value := getattr(one.facts, name)) is not None]:
            facts = replace(facts, **{name: float(pick(values))})  # type: ignore[arg-type]
    if busy := [one.facts.busy_shares for one in timed if one.facts.busy_shares]:
        facts = replace(facts, busy_shares=tuple(map(max, zip(*busy, strict=True))))
    rounds = tuple(one.samples["time_s"].shape[1] for one in timed)
    is_partial = any(one.partial for one in timed)
    return replace(first, samples=samples, facts=facts, launch_rounds=rounds, partial=is_partial)


def launch_times(result: CaseResult) -> list[Estimate]:
    """Each launch's median time. A log has a single time and no interval."""
    if result.facts.reported_s:
        return [Estimate(result.facts.reported_s)]
    ends = np.cumsum(result.launch_rounds[:-1], dtype=int)
    return list(map(median, np.split(slowest(result.samples, "time_s"), ends)))


def launch_variance(times: Sequence[Estimate]) -> Variance:
    """The variance of the log time over two or more launches, at least what their rounds imply."""
    between = trimmed_variance(np.log([one.value for one in times]))
    within = float(np.median(list(map(log_variance, times)))) / len(times)
    return replace(between, variance=max(between.variance, within))


def log_variance(time: Estimate) -> float:
    """The variance of the log of one launch's median, derived from its interval."""
    return (math.log(time.hi / time.lo) / 2 / _NORMAL_95) ** 2 if time.lo and time.hi else 0.0


def case_time(result: CaseResult) -> Estimate:
    """With several launches, the median of their medians, and an interval from their spread."""
    if result.facts.pass_rounds and not result.launch_rounds:
        return median_over_time(slowest(result.samples, "time_s"))
    times = launch_times(result)
    if len(times) == 1:
        return times[0]
    middle = float(np.median([one.value for one in times]))
    factor = math.exp(launch_variance(times).margin(ERROR_RATE))
    return Estimate(middle, middle / factor, middle * factor)
