"""How uncertain the ratio of two logs' times is.

A log has one time per case and no samples. But it has many sizes and often two placements, whose
ratios should agree, and a set of logs has many tests. Their scatter stands in for the samples.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from commbench.comparing.entries import CaseEntry, Entry
from commbench.core.grouping import group_by

# What one launch cannot show is assumed: launches differ by these fractions of the part of a time
# that bandwidth sets, and of the part that latency sets.
BANDWIDTH_SPREAD, LATENCY_SPREAD = 0.01, 0.15
# Now and then a healthy launch is off by much more at all sizes: 12% in real logs of pairs.
ODD_LAUNCH = math.log(1.15)
# Tests that disagree by more than this have changed unevenly, as when one host is slow.
MAX_BETWEEN_TESTS = ODD_LAUNCH / 2
MAX_LATENCY_S = 1e-4
LEAST_SIZES, LEAST_TESTS = 3, 5
# For normal noise, the standard deviation over the median absolute deviation.
_MAD_SCALE = 1.4826


@dataclass(frozen=True)
class Noise:
    """In units of the log of a ratio."""

    # Standard deviations. The assumed one moves all cases of a launch together.
    observed: float
    assumed: float
    # The change at this size and the adjacent ones. One outlier does not move it.
    nearby_change: float
    # The part of that which one odd launch could explain.
    odd_change: float


def log_noise(pairs: Sequence[tuple[Entry, Entry]]) -> dict[Entry, Noise]:
    """By new entry, for the pairs of imported times whose test has enough sizes."""
    of_cases = ((a, b) for a, b in pairs if isinstance(a, CaseEntry) and isinstance(b, CaseEntry))
    of_logs = (pair for pair in of_cases if all(one.result.facts.reported_s for one in pair))
    tests = [
        group_by(own, lambda pair: pair[1].result.case.size_bytes)
        for own in group_by(of_logs, _test_of).values()
    ]
    tests = [by_size for by_size in tests if len(by_size) >= LEAST_SIZES]
    shifts = [median(map(_change, by_size[max(by_size)])) for by_size in tests]
    usual, between = (median(shifts), _scatter(shifts)) if len(shifts) >= LEAST_TESTS else (0, 0)
    between = min(between, MAX_BETWEEN_TESTS)
    found: dict[Entry, Noise] = {}
    for by_size in tests:
        sizes = [by_size[size] for size in sorted(by_size)]
        latency_s = min(MAX_LATENCY_S, *(_time_s(base) for base, _ in sizes[0]))
        changes = [list(map(_change, own)) for own in sizes]
        for index, own in enumerate(sizes):
            nearby, wider = (_around(changes, index, count) for count in (3, 5))
            center = median(nearby)
            within = math.sqrt(sum((one - center) ** 2 for one in nearby) / (len(nearby) - 1))
            odd = center - usual if abs(center - usual) < ODD_LAUNCH else 0.0
            for base, new in own:
                assumed = BANDWIDTH_SPREAD + LATENCY_SPREAD * min(latency_s / _time_s(base), 1)
                observed = max(between, within, _scatter(wider))
                found[new] = Noise(observed, math.sqrt(2) * assumed, center, odd)
    return found


def _test_of(pair: tuple[CaseEntry, CaseEntry]) -> object:
    case = pair[1].result.case
    return pair[0].run, pair[1].run, case.benchmark, case.dtype, case.settings["op"]


def _time_s(entry: Entry) -> float:
    return entry.time_s or 0.0


def _change(pair: tuple[Entry, Entry]) -> float:
    return math.log(_time_s(pair[1]) / _time_s(pair[0]))


def _around(changes: Sequence[Sequence[float]], index: int, count: int) -> list[float]:
    start = max(min(index - count // 2, len(changes) - count), 0)
    return [one for own in changes[start : start + count] for one in own]


def _scatter(values: Sequence[float]) -> float:
    center = median(values)
    return _MAD_SCALE * median(abs(one - center) for one in values)
