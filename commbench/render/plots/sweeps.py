"""Curves over a sweep's own axis, such as the chunk size."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from commbench.render.plots import style
from commbench.render.plots.curves import Curve, Point
from commbench.render.plots.style import Interval

_MARKER_SIZES = {"o": 15, "D": 8, "s": 11}


def draw_overlap(panel: SubFigure, curves: Sequence[Curve], time_title: str = "Step time") -> None:
    overlap_axes, time_axes = panel.subplots(1, 2)
    keys = draw_sweeps(overlap_axes, curves, _overlap_estimate)
    _overlap_axis(overlap_axes, curves)
    draw_sweeps(time_axes, curves, style.time_estimate)
    style.time_axis(time_axes, style.times_of(curves), time_title)
    style.caption(panel, f"Overlap vs. {curves[0].case.axis_label}", curves, keys)


def _overlap_estimate(point: Point) -> Interval:
    return point.row.overlap, point.row.overlap_lo, point.row.overlap_hi


def _overlap_axis(axes: Axes, curves: Sequence[Curve]) -> None:
    medians = [point.row.overlap or 0.0 for curve in curves for point in curve.points]
    # Every median is visible; a very wide band may be clipped.
    bottom, top = axes.get_ylim()
    axes.set_ylim(
        min(max(bottom, min(medians) - 0.35), -0.05), max(min(top, max(medians) + 0.35), 1.0)
    )
    axes.axhline(0, color="#555555", linewidth=0.8, zorder=1)
    axes.yaxis.set_major_formatter(PercentFormatter(1.0, decimals=0))
    axes.set_ylabel("Overlap (communication hidden)")


def draw_sweeps(
    axes: Axes, curves: Sequence[Curve], estimate: Callable[[Point], Interval]
) -> list[Artist]:
    """Returns the legend's keys for the marks that were used."""
    places = [point.x for curve in curves for point in curve.points]
    sizes = [size for size in places if size]
    zero_at = style.zero_place(sizes) if 0 in places else None
    keys: dict[str, Artist] = {}
    for index, curve in enumerate(curves):
        look = style.line_style(index, curve)
        # A setting at the same x as a fixed size is marked, but is not part of the line.
        fixed = {point.x for point in curve.points if point.case.chunking == "fixed"}
        line = [p for p in curve.points if p.case.chunking == "fixed" or p.x not in fixed]
        line = [point for point in line if not point.case.uneven_bytes]
        xs = [point.x or zero_at or 0 for point in line]
        # A band that wide would hide the other curves.
        faint = curve.is_noise and estimate is _overlap_estimate
        if line:
            style.draw_line(axes, xs, [estimate(point) for point in line], look, faint)
        for point in curve.points:
            for label, mark in _marks(curve, point, look["color"]).items():
                place = [point.x or zero_at or 0], np.array(estimate(point)[:1], float)
                axes.plot(*place, linestyle="", clip_on=False, **mark)
                gray = _marks(curve, point, "#555555")[label]
                keys[label] = Line2D([], [], linestyle="", label=label, **gray)
    style.byte_axis(axes, sizes, curves[0].case.axis_label.capitalize(), zero_at)
    return [keys[label] for label in sorted(keys, key=str.lower)]


def _marks(curve: Curve, point: Point, color: str) -> dict[str, dict[str, Any]]:
    marks: dict[str, dict[str, Any]] = {}
    if highlight := point.row.highlight:
        label, marker = highlight
        frame = {"color": color, "markerfacecolor": "none", "markeredgewidth": 1.1, "zorder": 4}
        marks[label] = frame | {"marker": marker, "markersize": _MARKER_SIZES[marker]}
    if point.row.best and curve.choice:
        other = point.row.unproven_against(curve.choice)
        label = f"best, but no proven gain over {other}" if other else "best"
        star = {"marker": "*", "markersize": 12, "color": color, "zorder": 5}
        marks[label] = star | {"markerfacecolor": "white" if other else color}
    return marks
