"""Curves across runs that differ only in the number of ranks, or only in the batch size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Literal

import numpy as np

from commbench.core.collectives import BARRIER
from commbench.core.plan import DDP_STEP
from commbench.core.results import Run
from commbench.render.plots.curves import Curve, Point, curve_traits

# Of a sweep's message sizes, so many are drawn.
MAX_SIZES = 4

Placed = tuple[Run, Point]


def scaling_curves(by_chunk: Iterable[Curve]) -> list[Curve]:
    """A step has a curve at a fixed batch a rank; failing that, at a fixed global batch."""
    placed = _untuned(curve for curve in by_chunk if not curve.case.compute)
    curves = _lines(placed, "ranks")
    drawn = {id(point) for curve in curves for point in curve.points}
    rest = [(run, point) for run, point in placed if point.case.is_step and id(point) not in drawn]
    return _few_sizes(curves + _lines(rest, "ranks", fixed_global_batch=True))


def batch_curves(by_chunk: Iterable[Curve]) -> list[Curve]:
    # A single rank exposes no communication.
    steps = (one for one in by_chunk if one.case.benchmark == DDP_STEP and len(one.run.ranks) > 1)
    return _lines(_untuned(steps), "batch")


def place(point: Point, over: str | None) -> int:
    return point.row.world_size if over == "ranks" else point.case.batch or 0


def _untuned(by_chunk: Iterable[Curve]) -> list[Placed]:
    """Oldest first: each whole message or default bucketing; failing that, every chunk size."""
    placed = []
    for curve in sorted(by_chunk, key=lambda curve: curve.run.started_at):
        baseline = curve.choice.baseline if curve.choice else None
        placed += [(curve.run, p) for p in curve.points if not baseline or p.case == baseline.case]
    return placed


def _lines(
    placed: Sequence[Placed], over: Literal["ranks", "batch"], fixed_global_batch: bool = False
) -> list[Curve]:
    lines: dict[Hashable, dict[int, Placed]] = defaultdict(dict)
    for run, point in placed:
        traits = curve_traits(Curve(run, (point,), over=over))
        if fixed_global_batch:
            traits["shape"] = f"{point.row.global_batch} x {point.case.seq}"
        # Of two runs at one place, the later stays.
        lines[tuple(traits.items()), point.case.requested_bytes][place(point, over)] = run, point
    curves = (
        Curve(line[max(line)][0], tuple(line[x][1] for x in sorted(line)), over=over)
        for line in lines.values()
    )
    # A barrier has no other figure.
    return [one for one in curves if len(one.points) > 1 or one.case.benchmark == BARRIER]


def _few_sizes(curves: Sequence[Curve]) -> list[Curve]:
    """Spread evenly from the smallest size to the largest."""
    sweeps = defaultdict(list)
    for curve in curves:
        sweeps[tuple((curve_traits(curve) | {"size": None}).items())].append(curve)
    kept = []
    for sweep in sweeps.values():
        sweep.sort(key=lambda curve: curve.case.size_bytes)
        indices = np.linspace(0, len(sweep) - 1, min(len(sweep), MAX_SIZES)).round()
        kept += [sweep[int(index)] for index in indices]
    return kept
