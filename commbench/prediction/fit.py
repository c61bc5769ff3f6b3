"""Fits each collective's time vs. message size, from measured or imported results."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.optimize import isotonic_regression

from commbench.analysis.summary import rows_of_kind
from commbench.benchmarks.collectives.summary import CollectiveSummary
from commbench.benchmarks.pairs.spec import LATENCY_BYTES
from commbench.benchmarks.replay.spec import ReplayCase
from commbench.core.collectives import COLLECTIVES
from commbench.core.errors import UsageError
from commbench.core.grouping import group_by
from commbench.core.results import Floats, Run
from commbench.host.topology import host_family

# A curve that gained more than this over its last doubling has not reached its peak.
STILL_RISING = 1.05
MAX_LEFT_OUT = 64
_SETTINGS = ("label", "backend", "link", "algo", "groups")


@dataclass(frozen=True, eq=False)
class CostCurve:
    """Piecewise linear, so that it follows a library's protocol switches."""

    sizes: Floats
    times_s: Floats

    @classmethod
    def through(cls, sizes: Floats, times_s: Floats) -> CostCurve:
        """Makes the times monotonic: if a larger message was faster, the two are averaged."""
        return cls(sizes, np.exp(isotonic_regression(np.log(times_s)).x))

    @cached_property
    def latency_s(self) -> float:
        """The time at the smallest size or, if that is large, the intercept of the first three."""
        if self.sizes[0] <= LATENCY_BYTES:
            return float(self.times_s[0])
        if len(self.sizes) == 1:
            return 0.0
        start_s = np.polyfit(self.sizes[:3], self.times_s[:3], 1, w=1 / self.times_s[:3])[1]
        return float(np.clip(start_s, 0, self.times_s[0]))

    def time_s(self, size_bytes: float) -> float:
        """Extrapolates at the bandwidth of the largest size."""
        if size_bytes > self.sizes[-1]:
            return float(self.times_s[-1] * size_bytes / self.sizes[-1])
        return float(np.interp(size_bytes, [0, *self.sizes], [self.latency_s, *self.times_s]))

    @property
    def peak_bytes_s(self) -> float:
        return float((self.sizes / self.times_s).max())

    @property
    def is_still_rising(self) -> bool:
        size = self.sizes[-1]
        at_end, before = size / self.time_s(size), size / 2 / self.time_s(size / 2)
        return len(self.sizes) == 1 or bool(at_end >= self.peak_bytes_s > STILL_RISING * before)

    @property
    def half_size_bytes(self) -> float | None:
        """The smallest size that reaches half the peak bandwidth."""
        if not self.latency_s:
            return None
        sizes, times_s = np.r_[0, self.sizes], np.r_[self.latency_s, self.times_s]
        ahead = sizes - times_s * self.peak_bytes_s / 2
        end = int(np.argmax(ahead >= 0))
        return float(np.interp(0, ahead[end - 1 : end + 1], sizes[end - 1 : end + 1]))


@dataclass(eq=False)
class Fit:
    # The first of the results behind it, for their settings.
    row: CollectiveSummary
    runs: int
    sizes: Floats
    # At each size, the median over runs and placements.
    times_s: Floats

    def __post_init__(self) -> None:
        self.run, self.collective = self.row.run, self.row.case.collective.name
        self.ranks: int = self.row.case.group_size or self.row.world.world_size
        # Of one group; None if a log does not name them.
        self.hosts = _hosts(self.row)

    @cached_property
    def curve(self) -> CostCurve:
        return CostCurve.through(self.sizes, self.times_s)

    @property
    def bus_factor(self) -> float:
        return COLLECTIVES[self.collective].bus_factor(self.ranks)

    @property
    def scope(self) -> str:
        return "unknown" if self.hosts is None else "inter-node" if self.hosts > 1 else "intra-node"

    def left_out_errors(self) -> list[float]:
        """The leave-one-out error at each size except the smallest and the largest."""
        inner, errors = range(1, len(self.sizes) - 1), []
        for index in inner[:: math.ceil(len(inner) / MAX_LEFT_OUT) or 1]:
            rest = CostCurve.through(*(np.delete(one, index) for one in (self.sizes, self.times_s)))
            errors.append(abs(rest.time_s(self.sizes[index]) / self.times_s[index] - 1))
        return errors


def fit_collectives(runs: Iterable[Run]) -> list[Fit]:
    """One for each collective, number of ranks and hosts, and setting."""
    alike: dict[Hashable, list[CollectiveSummary]] = defaultdict(list)
    for run in runs:
        family = frozenset(map(host_family, run.hosts))
        for row in rows_of_kind(run, CollectiveSummary):
            is_of_job = isinstance(row.case, ReplayCase)
            if row.busbw_gb_s and row.case.chunking == "none" and not (is_of_job or row.host_bound):
                shape = (
                    row.case.benchmark,
                    row.case.group_size or row.world.world_size,
                    _hosts(row),
                    row.case.groups,
                )
                how = (
                    row.case.link,
                    row.world.backend,
                    row.case.algo,
                    run.ranks[0].device_model,
                    run.label,
                )
                alike[shape, how, family, tuple(run.env.items())].append(row)
    if not alike:
        raise UsageError(
            "Nothing to fit: these results have no collective on whole messages, on 2 ranks or "
            "more, with no compute, and large enough that the host does not bound its time."
        )
    return sorted(map(_fit, alike.values()), key=lambda fit: (fit.scope != "intra-node", fit.ranks))


def _hosts(row: CollectiveSummary) -> int | None:
    if row.group_hosts:
        return len(row.group_hosts)
    # A log with split groups does not give each group's hosts, unless there is only one.
    return None if row.case.group_size and row.hosts != 1 else row.hosts


def _fit(rows: Sequence[CollectiveSummary]) -> Fit:
    by_size = group_by(rows, lambda row: row.case.size_bytes)
    sizes, first = sorted(by_size), rows[0]
    times_s = np.array([np.median([row.time_s for row in by_size[size]]) for size in sizes])
    return Fit(first, len({row.run for row in rows}), np.array(sizes, dtype=float), times_s)


def fit_rows(fits: Iterable[Fit]) -> list[dict[str, Any]]:
    """The keys of `predict --from RESULTS --format json`, with no model."""
    return [
        {
            "benchmark": fit.collective,
            "scope": fit.scope,
            "world_size": fit.ranks,
            "hosts": fit.hosts,
            **{key: fit.row.value(key) for key in _SETTINGS},
            "device_name": fit.run.ranks[0].device_model or None,
            "runs": fit.runs,
            "sizes": len(fit.sizes),
            "least_bytes": int(fit.sizes[0]),
            "most_bytes": int(fit.sizes[-1]),
            "latency_s": fit.curve.latency_s or None,
            "latency_extrapolated": bool(fit.sizes[0] > LATENCY_BYTES),
            "peak_busbw_gb_s": fit.curve.peak_bytes_s * fit.bus_factor / 1e9,
            "still_rising": fit.curve.is_still_rising,
            "half_size_bytes": (half := fit.curve.half_size_bytes) and round(half),
            "error": float(np.median(errors)) if (errors := fit.left_out_errors()) else None,
            "worst_error": float(max(errors)) if errors else None,
        }
        for fit in fits
    ]
