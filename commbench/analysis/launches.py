"""Pools a case's launches. Launches differ more than the rounds of one launch do."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from commbench.analysis.overlap import slowest
from commbench.analysis.statistics import ERROR_RATE, Estimate, Variance, median, trimmed_variance
from commbench.core.case import Case
from commbench.core.results import CaseResult

_NORMAL_95 = 1.96


def pooled(results: Iterable[CaseResult]) -> list[CaseResult]:
    """One result a case. Only a launch that failed stays apart, so that it hides no figures."""
    by_case: dict[tuple[Case, bool], list[CaseResult]] = defaultdict(list)
    for result in results:
        by_case[result.case, result.status == "failed"].append(result)
    return list(map(_pool, by_case.values()))


def _pool(launches: Sequence[CaseResult]) -> CaseResult:
    timed = [one for one in launches if one.has_times]
    if wrong := next((one for one in launches if one.status == "wrong"), None):
        return wrong
    if len(timed) < 2:
        return (timed or launches)[0]
    first = timed[0]
    shared = (name for name in first.samples if all(name in one.samples for one in timed))
    samples = {name: np.hstack([one.samples[name] for one in timed]) for name in shared}
    facts = first.facts
    # Each launch calibrates and measures these anew.
    for name, pick in (("compute_flop", np.median), ("steal_share", max), ("clock_error_s", max)):
        if values := [value for one in timed if (value := getattr(one.facts, name)) is not None]:
            facts = replace(facts, **{name: float(pick(values))})  # type: ignore[arg-type]
    rounds = tuple(one.samples["time_s"].shape[1] for one in timed)
    return replace(first, samples=samples, facts=facts, launch_rounds=rounds)


def launch_times(result: CaseResult) -> list[Estimate]:
    """Each launch's median time. A log has one time, and nothing to make an interval from."""
    if result.facts.reported_s:
        return [Estimate(result.facts.reported_s)]
    ends = np.cumsum(result.launch_rounds[:-1], dtype=int)
    return list(map(median, np.split(slowest(result.samples, "time_s"), ends)))


def launch_variance(times: Sequence[Estimate]) -> Variance:
    """Of two or more launches. They may agree by luck, so it is no less than their rounds imply."""
    between = trimmed_variance(np.log([one.value for one in times]))
    within = float(np.median(list(map(log_variance, times)))) / len(times)
    return replace(between, variance=max(between.variance, within))


def log_variance(time: Estimate) -> float:
    """Of one launch's median, as its interval implies."""
    return (math.log(time.hi / time.lo) / 2 / _NORMAL_95) ** 2 if time.lo and time.hi else 0.0


def case_time(result: CaseResult) -> Estimate:
    """With several launches, the median of their medians, and an interval from their spread."""
    times = launch_times(result)
    if len(times) == 1:
        return times[0]
    middle = float(np.median([one.value for one in times]))
    factor = math.exp(launch_variance(times).margin(ERROR_RATE))
    return Estimate(middle, middle / factor, middle * factor)
