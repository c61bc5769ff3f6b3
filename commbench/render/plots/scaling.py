"""Time and throughput against the number of ranks, from runs that differ in nothing else."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from matplotlib.figure import SubFigure
from matplotlib.ticker import NullLocator

from commbench.render.plots.curves import Curve, Point, curve_traits, global_batch
from commbench.render.plots.style import (
    caption,
    draw_expected_rates,
    draw_line,
    line_style,
    rate_figures,
    time_axis,
    time_figures,
)
from commbench.spec.collectives import BARRIER
from commbench.spec.results import Run

# Of a sweep's message sizes, so many are drawn.
MAX_SIZES = 4

Placed = tuple[Run, Point]


def scaling_curves(by_chunk: Iterable[Curve]) -> list[Curve]:
    """A barrier has no other figure, so it is drawn even at one number of ranks."""
    placed = [(curve.run, point) for curve in by_chunk for point in _untuned(curve)]
    placed.sort(key=lambda pair: pair[0].started_at)
    curves = _lines(placed, fixed_global_batch=False)
    drawn = {id(point) for curve in curves for point in curve.points}
    rest = [(run, point) for run, point in placed if point.case.is_step and id(point) not in drawn]
    return _few_sizes(curves + _lines(rest, fixed_global_batch=True))


def _untuned(curve: Curve) -> list[Point]:
    """The whole message or the default buckets; failing that, every chunk size."""
    if curve.case.compute:
        return []
    baseline = curve.choice.baseline if curve.choice else None
    return [point for point in curve.points if baseline is None or point.case == baseline.case]


def _lines(placed: Sequence[Placed], fixed_global_batch: bool) -> list[Curve]:
    lines: dict[Hashable, dict[int, Placed]] = defaultdict(dict)
    for run, point in placed:
        traits = curve_traits(Curve(run, (point,), over_ranks=True))
        if fixed_global_batch:
            traits["shape"] = f"{global_batch(point)} x {point.case.seq}"
        # Of two runs with equally many ranks, the later stays.
        lines[tuple(traits.items()), point.case.requested_bytes][point.row.world_size] = run, point
    return [
        Curve(line[max(line)][0], tuple(line[ranks][1] for ranks in sorted(line)), over_ranks=True)
        for line in lines.values()
        if len(line) > 1 or line[max(line)][1].case.benchmark == BARRIER
    ]


def _few_sizes(curves: Sequence[Curve]) -> list[Curve]:
    """Spread evenly from the smallest size to the largest."""
    sweeps = defaultdict(list)
    for curve in curves:
        sweeps[tuple((curve_traits(curve) | {"size": None}).items())].append(curve)
    kept = []
    for sweep in sweeps.values():
        sweep.sort(key=lambda curve: curve.case.size_bytes)
        places = np.linspace(0, len(sweep) - 1, min(len(sweep), MAX_SIZES)).round()
        kept += [sweep[int(place)] for place in places]
    return kept


def draw_scaling(panel: SubFigure, curves: Sequence[Curve]) -> None:
    steps = curves[0].case.is_step
    points = [point for curve in curves for point in curve.points]
    rate = "samples_per_s" if steps else "busbw_gb_s"
    has_rate = any(getattr(point.row, rate) for point in points)
    time_axes, *rate_axes = panel.subplots(1, 1 + has_rate, squeeze=False).flat
    for index, curve in enumerate(curves):
        xs, style = [point.row.world_size for point in curve.points], line_style(index, curve)
        draw_line(time_axes, xs, list(map(time_figures, curve.points)), style)
        for axes in rate_axes:
            draw_line(axes, xs, [rate_figures(point, rate) for point in curve.points], style)
    counts = sorted({point.row.world_size for point in points})
    for axes in (time_axes, *rate_axes):
        axes.set_xscale("log", base=2)
        axes.set_xticks(counts, list(map(str, counts)))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_xlabel("Ranks")
    time_axis(time_axes, [p.row.time_s or 0.0 for p in points], "Step time" if steps else "Time")
    keys = []
    for axes in rate_axes:
        keys += [] if steps else draw_expected_rates(axes, curves)
        axes.set_ylim(0, axes.get_ylim()[1] * 1.03)
        axes.set_ylabel("Samples a second, all ranks" if steps else "Bus bandwidth (GB/s)")
    caption(panel, "Scaling with the number of ranks", curves, keys)
