"""Separates the wait for a late rank from the transfer time, and detects stragglers."""

from dataclasses import dataclass

import numpy as np

from commbench.analysis.overlap import slowest
from commbench.analysis.statistics import median
from commbench.core.results import LATE, CaseResult

# Ranks leave a barrier up to one message latency apart, so smaller delays are ignored.
LEAST_LATE_S = 1e-3
LEAST_LATE_SHARE = 0.1
STEADY_SHARE = 0.75


@dataclass(frozen=True)
class Arrival:
    # From the first rank's start to the last rank's, and from there until all have finished.
    skew_s: float
    transfer_s: float
    # The row of samples of a rank that is consistently late, and its delay.
    late_row: int | None
    late_s: float | None


def arrival(result: CaseResult) -> Arrival | None:
    if LATE not in result.samples:
        return None
    late, operations = result.samples[LATE], result.case.ops_per_sample
    last = late.max(axis=0)
    skew_s = float(np.median(last - late.min(axis=0)))
    busy_s = float(np.median((late + operations * result.samples["time_s"]).max(axis=0) - last))

    # Relative to the median rank, so that one early rank does not make all others late.
    behind = late - np.quantile(late, 0.5, axis=0, method="lower")
    row = int(np.median(behind, axis=1).argmax())
    usual = median(behind[row])
    least_s = max(LEAST_LATE_S, LEAST_LATE_SHARE * busy_s / operations) + (
        result.facts.clock_error_s or 0
    )
    steady = (usual.lo or 0) > least_s and np.mean(behind[row] > least_s) >= STEADY_SHARE
    # A rank that starts late and finishes equally late, as under time slicing, delays no one.
    waited_s = operations * float(np.median(slowest(result.samples, "time_s"))) - busy_s
    if not steady or waited_s < usual.value / 2:
        return Arrival(skew_s, busy_s / operations, None, None)
    return Arrival(skew_s, busy_s / operations, row, usual.value)
