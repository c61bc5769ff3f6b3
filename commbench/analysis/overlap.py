"""Overlap from paired rounds, and from timelines."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from commbench.analysis.timeline import step_timelines
from commbench.core.results import Floats, Span

# An interval wider than this cannot tell a quarter hidden from three quarters hidden.
WIDE_OVERLAP_INTERVAL = 0.5


def slowest(samples: Mapping[str, Floats], name: str) -> Floats:
    """Each round's time: that of its slowest rank."""
    return np.asarray(samples[name].max(axis=0))


def exposed_by_round(samples: Mapping[str, Floats]) -> Floats:
    return slowest(samples, "time_s") - slowest(samples, "compute_s")


def overlap_by_round(samples: Mapping[str, Floats]) -> Floats:
    return 1 - exposed_by_round(samples) / slowest(samples, "comm_s")


def timeline_overlap(timelines: Iterable[Sequence[Span]]) -> float | None:
    """The share of transfer time during which gradients were still being computed."""
    shares = [
        _covered_s(step.transfers, step.tail_s[0]) / total_s
        for ranks in step_timelines(timelines)
        for step in ranks
        if (total_s := _covered_s(step.transfers, np.inf))
    ]
    return float(np.median(shares)) if shares else None


def _covered_s(spans: Sequence[Span], until_s: float) -> float:
    """The length of the spans' union, up to `until_s`."""
    covered_s = reached_s = 0.0
    for span in sorted(spans, key=lambda span: span.start_s):
        end_s = min(span.end_s, until_s)
        covered_s += max(end_s - max(span.start_s, reached_s), 0.0)
        reached_s = max(reached_s, end_s)
    return covered_s
