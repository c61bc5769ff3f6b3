"""Judges whether a group's samples are enough, when the user gave no count."""

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from commbench.analysis.choice import choose_best
from commbench.analysis.launches import case_time
from commbench.analysis.overlap import overlap_of, slowest
from commbench.core.results import CaseResult, Run

# Widths of the 95% intervals: relative for the time, absolute for the overlap.
PRECISE_TIME_WIDTH, PRECISE_OVERLAP_WIDTH, SUFFICIENT_OVERLAP_WIDTH = 0.04, 0.1, 0.2
# `tune` needs only the gain of its best case.
PRECISE_GAIN_MARGIN = 0.015
# Transfers that take this long are no longer timed alone once most samples agree this well.
SLOW_COMM_S, STEADY_COMM = 0.05, 0.02


class Precision(IntEnum):
    ROUGH = 0
    # Good enough to decide by.
    SUFFICIENT = 1
    # More samples would change nothing.
    PRECISE = 2


def precision(results: Sequence[CaseResult]) -> Precision:
    """Of the cases of one group."""
    if results[0].case.picks_cases:
        is_known = _gain_margin(results) <= PRECISE_GAIN_MARGIN
        return Precision.PRECISE if is_known else Precision.ROUGH
    times = map(case_time, results)
    has_times = all(time.width <= PRECISE_TIME_WIDTH * time.value for time in times)
    if "comm_s" not in results[0].samples:
        return Precision.PRECISE if has_times else Precision.ROUGH
    width = max(overlap_of(one, [r for r in results if r is not one]).width for one in results)
    if has_times and width <= PRECISE_OVERLAP_WIDTH:
        return Precision.PRECISE
    return Precision.SUFFICIENT if width <= SUFFICIENT_OVERLAP_WIDTH else Precision.ROUGH


def _gain_margin(results: Sequence[CaseResult]) -> float:
    """How well the best case's gain is known. If the baseline is best: how large one could be."""
    choice = choose_best(results)
    assert choice
    if gain := choice.gain:
        return np.inf if gain.lo is None else gain.value - gain.lo
    lows = (-np.inf if one.lo is None else one.lo for one in choice.slowdowns.values())
    return -min(lows, default=0.0)


def steady_comm(result: CaseResult, group: Sequence[CaseResult]) -> int | None:
    """The round whose `comm_s` can stand for later rounds, if that time is slow and steady.

    Most of its own samples must agree with it or, while it has only one, most of the group's.
    """
    if "comm_s" not in result.samples:
        return None
    own_s = slowest(result.samples, "comm_s")
    middle = int(np.argsort(own_s)[(len(own_s) - 1) // 2])
    all_s = own_s if len(own_s) > 1 else np.hstack([slowest(r.samples, "comm_s") for r in group])
    agreeing = np.count_nonzero(abs(all_s / own_s[middle] - 1) <= STEADY_COMM)
    return middle if agreeing > max(len(all_s) / 2, 1) and own_s[middle] >= SLOW_COMM_S else None


def seconds_for(run: Run, factor: float) -> float:
    """Roughly how long the run would take with `factor` times its rounds."""
    sampled_s = 0.0
    for result in (one for one in run.results if one.has_times):
        total_s = {name: float(slowest(result.samples, name).sum()) for name in result.samples}
        rounds = result.samples["time_s"].shape[1]
        sampled_s += result.case.ops_per_sample * (
            total_s["time_s"]
            # Two cases share each of these.
            + total_s.get("compute_s", 0) / 2
            + total_s.get("comm_s", 0) * (result.facts.comm_samples == rounds)
        )
    return (run.elapsed_s or 0) + (factor - 1) * sampled_s
