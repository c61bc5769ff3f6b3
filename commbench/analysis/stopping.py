"""Decides how long to sample when the user gave no count."""

from collections.abc import Mapping, Sequence

from commbench.analysis.overlap import overlap_by_round, slowest
from commbench.analysis.statistics import median
from commbench.core.results import Floats

# Half-widths of the 95% intervals: relative for the time, absolute for the overlap.
TIME_PRECISION = 0.02
OVERLAP_PRECISION = 0.05
# A few fast rounds can agree only because they all fell within one quiet period.
PRECISE_AFTER_ROUNDS = 10
PRECISE_AFTER_S = 0.2
MAX_ROUNDS = 2000


def more_rounds(cases: Sequence[Mapping[str, Floats]], elapsed_s: float, budget_s: float) -> int:
    """How many rounds to add before asking again; 0 to stop."""
    rounds = cases[0]["time_s"].shape[1]
    settled = rounds >= PRECISE_AFTER_ROUNDS and elapsed_s >= PRECISE_AFTER_S
    if settled and all(map(_is_precise, cases)):
        return 0
    affordable = int((budget_s - elapsed_s) * rounds / elapsed_s)
    return max(min(rounds // 2, affordable, MAX_ROUNDS - rounds), 0)


def _is_precise(samples: Mapping[str, Floats]) -> bool:
    time = median(slowest(samples, "time_s"))
    if time.width > 2 * TIME_PRECISION * time.value:
        return False
    if "comm_s" not in samples:
        return True
    return median(overlap_by_round(samples)).width <= 2 * OVERLAP_PRECISION
