"""Tells the wait for a late rank apart from the transfer, and names a rank that is always late."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from commbench.analysis.overlap import slowest
from commbench.analysis.statistics import median
from commbench.core.results import LATE, CaseResult

# A barrier lets ranks go a message's latency apart, which is no fault of theirs.
LEAST_LATE_S = 1e-3
LEAST_LATE_SHARE = 0.1
STEADY_SHARE = 0.75


@dataclass(frozen=True)
class Arrival:
    # From the first rank's start to the last's; and from there to the last rank's end.
    skew_s: float
    transfer_s: float
    # The place among the samples' rows of a rank that is steadily late, and by how much.
    late_row: int | None
    late_s: float | None


def arrival(result: CaseResult) -> Arrival | None:
    if LATE not in result.samples:
        return None
    late, operations = result.samples[LATE], result.case.ops_per_sample
    last = late.max(axis=0)
    skew_s = float(np.median(last - late.min(axis=0)))
    busy_s = float(np.median((late + operations * result.samples["time_s"]).max(axis=0) - last))

    # Against the middle rank, so that one early rank does not make all others late.
    behind = late - np.quantile(late, 0.5, axis=0, method="lower")
    row = int(np.median(behind, axis=1).argmax())
    usual = median(behind[row])
    least_s = max(LEAST_LATE_S, LEAST_LATE_SHARE * busy_s) + (result.facts.clock_error_s or 0)
    steady = (usual.lo or 0) > least_s and np.mean(behind[row] > least_s) >= STEADY_SHARE
    # A rank that starts late and ends as late, as under time slicing, has kept nobody waiting.
    waited_s = operations * float(np.median(slowest(result.samples, "time_s"))) - busy_s
    if not steady or waited_s < usual.value / 2:
        return Arrival(skew_s, busy_s / operations, None, None)
    return Arrival(skew_s, busy_s / operations, row, usual.value)
