"""Curves over a sweep's own axis, such as the chunk size."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from commbench.analysis.choice import BEST
from commbench.render.plots import style
from commbench.render.plots.curves import Curve, Point, swept
from commbench.render.plots.style import Interval

_MARKER_SIZES = {"o": 15, "D": 8, "s": 11}


def draw_overlap(panel: SubFigure, curves: Sequence[Curve], time_title: str = "Step time") -> None:
    overlap_axes, time_axes = panel.subplots(1, 2, width_ratios=(3, 2))
    bottom, top = _overlap_limits(curves)

    def estimate(point: Point) -> Interval:
        row = point.row
        if row.overlap is None or not row.has_telling_overlap or not bottom <= row.overlap <= top:
            return None, None, None
        if row.overlap_uncertain:
            return row.overlap, None, None
        return row.overlap, row.overlap_lo, row.overlap_hi

    keys = draw_sweeps(overlap_axes, curves, estimate, fades_noise=True)
    _overlap_axis(overlap_axes, bottom, top)
    keys += _mark_off_scale(overlap_axes, curves, bottom, top)
    draw_sweeps(time_axes, curves, style.time_estimate, most_ticks=5)
    style.time_axis(time_axes, style.times_of(curves), time_title)
    style.caption(panel, f"Overlap vs. {curves[0].case.axis_label}", curves, keys)


def _overlap_limits(curves: Sequence[Curve]) -> tuple[float, float]:
    """From 0 to 100%, and as far beyond as the curves go that can be read."""
    readable = [curve for curve in curves if not curve.is_noise]
    rows = [point.row for curve in swept(readable) or readable or curves for point in curve.points]
    values = [row.overlap for row in rows if row.overlap is not None and row.has_telling_overlap]
    return min(min(values, default=0) - 0.15, -0.05), max(max(values, default=0) + 0.05, 1.0)


def _overlap_axis(axes: Axes, bottom: float, top: float) -> None:
    axes.set_ylim(bottom, top)
    axes.axhline(0, color="#555555", linewidth=0.8, zorder=1)
    axes.yaxis.set_major_formatter(PercentFormatter(1.0, decimals=0))
    axes.set_ylabel("Overlap (transfer time\nhidden behind compute)")


def _mark_off_scale(axes: Axes, curves: Sequence[Curve], bottom: float, top: float) -> list[Artist]:
    zero_at, keys = _zero_at(curves), {}
    for curve, color in zip(curves, style.COLORS, strict=False):
        for point in curve.points:
            value = point.row.overlap
            if value is None or not point.row.has_telling_overlap or bottom <= value <= top:
                continue
            edge, marker, side = (bottom, "v", "below") if value < bottom else (top, "^", "above")
            axes.plot(point.x or zero_at or 0, edge, marker=marker, color=color, clip_on=False)
            label = f"{side} the scale"
            keys[label] = Line2D([], [], linestyle="", marker=marker, color="#555555", label=label)
    return list(keys.values())


def _zero_at(curves: Sequence[Curve]) -> float | None:
    places = [point.x for curve in curves for point in curve.points]
    return style.zero_place([size for size in places if size]) if 0 in places else None


def draw_sweeps(
    axes: Axes,
    curves: Sequence[Curve],
    estimate: Callable[[Point], Interval],
    fades_noise: bool = False,
    most_ticks: int = style.MAX_BYTE_TICKS,
) -> list[Artist]:
    """Returns the legend's keys for the marks that were used."""
    sizes = [point.x for curve in curves for point in curve.points if point.x]
    zero_at = _zero_at(curves)
    keys: dict[str, Artist] = {}
    for index, curve in enumerate(curves):
        look = style.line_style(index, curve)
        # A setting at the same x as a fixed size is marked, but is not part of the line.
        fixed = {point.x for point in curve.points if point.case.chunking == "fixed"}
        line = [p for p in curve.points if p.case.chunking == "fixed" or p.x not in fixed]
        line = [point for point in line if not point.case.uneven_bytes]
        xs = [point.x or zero_at or 0 for point in line]
        estimates = list(map(estimate, line))
        if is_faded := fades_noise and curve.is_noise:
            # Its band would fill the panel, and hide the other curves.
            estimates = [(value, None, None) for value, _, _ in estimates]
            look |= {"alpha": 0.45, "linewidth": 0.9, "markersize": 3.5}
        if line:
            style.draw_line(axes, xs, estimates, look)
        for point in () if is_faded else curve.points:
            for label, mark in _marks(curve, point, look["color"]).items():
                place = [point.x or zero_at or 0], np.array(estimate(point)[:1], float)
                axes.plot(*place, linestyle="", clip_on=False, **mark)
                gray = _marks(curve, point, "#555555")[label]
                keys[label] = Line2D([], [], linestyle="", label=label, **gray)
    style.byte_axis(
        axes, sizes, curves[0].case.axis_label.capitalize(), zero_at, most_ticks=most_ticks
    )
    # Points that are off the scale must not shrink the axis.
    axes.update_datalim([(x, 0) for x in (*sizes, zero_at) if x], updatey=False)
    axes.autoscale_view()
    return [keys[label] for label in sorted(keys, key=str.lower)]


def _marks(curve: Curve, point: Point, color: str) -> dict[str, dict[str, Any]]:
    marks: dict[str, dict[str, Any]] = {}
    if highlight := point.row.highlight:
        label, marker = highlight
        frame = {"color": color, "markerfacecolor": "none", "markeredgewidth": 1.1, "zorder": 4}
        marks[label] = frame | {"marker": marker, "markersize": _MARKER_SIZES[marker]}
    if point.row.ranking == BEST:
        marks["best (shortest time)"] = {
            "marker": "*",
            "markersize": 12,
            "color": color,
            "zorder": 5,
        }
    return marks
