"""Sets of time intervals, as arrays with a row of start and end for each."""

from collections.abc import Iterable
from itertools import chain

import numpy as np

from commbench.core.results import Floats


def as_intervals(pairs: Iterable[tuple[float, float]]) -> Floats:
    return np.fromiter(chain.from_iterable(pairs), np.float64).reshape(-1, 2)


def union(*sets: Floats, gap_s: float = 0.0) -> Floats:
    """Sorted and disjoint. Gaps up to `gap_s` are closed."""
    rows = np.concatenate([np.empty((0, 2)), *sets])
    if not len(rows):
        return rows
    starts, ends = rows[np.argsort(rows[:, 0], kind="stable")].T
    ends = np.maximum.accumulate(ends)
    breaks = starts[1:] > ends[:-1] + gap_s
    return np.column_stack([starts[np.r_[True, breaks]], ends[np.r_[breaks, True]]])


def without(kept: Floats, removed: Floats) -> Floats:
    return _complement(union(_complement(union(kept)), removed))


def _complement(merged: Floats) -> Floats:
    gaps = np.r_[-np.inf, merged.ravel(), np.inf].reshape(-1, 2)
    return np.asarray(gaps[gaps[:, 0] < gaps[:, 1]])


def covered_s(merged: Floats, windows: Floats) -> Floats:
    """For each window, how much of it the union `merged` covers."""
    if not len(merged):
        return np.zeros(len(windows))
    totals_s = np.r_[0, np.cumsum(merged[:, 1] - merged[:, 0])]
    until_s = np.interp(windows, merged.ravel(), np.repeat(totals_s, 2)[1:-1])
    return np.asarray(np.maximum(until_s[:, 1] - until_s[:, 0], 0))


def shares_s(windows: Floats) -> Floats:
    """Each window's length, with the time in which several are open divided among them."""
    edges = np.sort(windows.ravel())
    opened, closed = (np.searchsorted(np.sort(ends), edges[:-1], "right") for ends in windows.T)
    until_s = np.r_[0, np.cumsum(np.diff(edges) / np.maximum(opened - closed, 1))]
    return np.asarray(np.diff(np.interp(windows, edges, until_s))[:, 0])


def is_within(times_s: Floats, merged: Floats) -> np.ndarray:
    return np.asarray(np.searchsorted(merged.ravel(), times_s, "right") % 2 == 1)


def within(kept: Floats, limits: Floats) -> Floats:
    return without(kept, _complement(union(limits)))
