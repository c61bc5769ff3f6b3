"""Figures over chunk size: overlap beside time, and time alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from commbench.core.plan import Case
from commbench.render.plots.curves import Curve, Point
from commbench.render.plots.style import (
    Figures,
    byte_axis,
    caption,
    draw_line,
    line_style,
    time_axis,
    time_figures,
    zero_place,
)

_BEST = "best"
_UNPROVEN = "best, but no proven gain over the {}"
_DEFAULT = "PyTorch's default"
_SINGLE = "single bucket"
_UNEVEN = "uneven caps, at their largest"
_WHOLE = "whole message"
_SHARE = "one chunk a server"


def draw_overlap(panel: SubFigure, curves: Sequence[Curve]) -> None:
    case = curves[0].case
    overlap_axes, time_axes = panel.subplots(1, 2)
    keys = _draw_curves(overlap_axes, curves, _overlap_figures)
    _overlap_axis(overlap_axes, curves)
    _draw_curves(time_axes, curves, time_figures)
    time_axis(time_axes, _times_s(curves), "Step time" if case.is_step else "Time with compute")
    caption(panel, f"Overlap against {_subject(case).lower()}", curves, keys)


def draw_chunk_time(panel: SubFigure, curves: Sequence[Curve]) -> None:
    axes = panel.subplots()
    keys = _draw_curves(axes, curves, time_figures)
    time_axis(axes, _times_s(curves), "Total time")
    caption(panel, "Total time against chunk size", curves, keys)


def _subject(case: Case) -> str:
    if case.layers_per_group:
        return "Size of a group of layers"
    return "Bucket cap" if case.is_ddp else "Chunk size"


def _overlap_figures(point: Point) -> Figures:
    return point.row.overlap, point.row.overlap_lo, point.row.overlap_hi


def _times_s(curves: Sequence[Curve]) -> list[float]:
    return [point.row.time_s or 0.0 for curve in curves for point in curve.points]


def _overlap_axis(axes: Axes, curves: Sequence[Curve]) -> None:
    medians = [point.row.overlap or 0.0 for curve in curves for point in curve.points]
    # Every median is in view; a band that is mere noise may run off the edge.
    bottom, top = axes.get_ylim()
    axes.set_ylim(
        min(max(bottom, min(medians) - 0.35), -0.05), max(min(top, max(medians) + 0.35), 1.0)
    )
    axes.axhline(0, color="#555555", linewidth=0.8, zorder=1)
    axes.yaxis.set_major_formatter(PercentFormatter(1.0, decimals=0))
    axes.set_ylabel("Overlap (share hidden)")


def _draw_curves(
    axes: Axes, curves: Sequence[Curve], figures_of: Callable[[Point], Figures]
) -> list[Artist]:
    """Returns the legend's keys for the marks that were used."""
    places = [point.x_bytes for curve in curves for point in curve.points]
    sizes = [size for size in places if size]
    zero_at = zero_place(sizes) if 0 in places else None
    keys: dict[str, Artist] = {}
    for index, curve in enumerate(curves):
        style = line_style(index, curve)
        # A setting that shares its place with a fixed size is marked, but kept off the line.
        fixed = {point.x_bytes for point in curve.points if point.case.chunking == "fixed"}
        line = [p for p in curve.points if p.case.chunking == "fixed" or p.x_bytes not in fixed]
        line = [point for point in line if not point.case.uneven_bytes]
        xs = [point.x_bytes or zero_at or 0 for point in line]
        # A band that wide would bury the other curves.
        faint = curve.is_noise and figures_of is _overlap_figures
        if line:
            draw_line(axes, xs, [figures_of(point) for point in line], style, faint)
        for point in curve.points:
            for label, mark in _marks(curve, point, style["color"]).items():
                place = [point.x_bytes or zero_at or 0], np.array(figures_of(point)[:1], float)
                axes.plot(*place, linestyle="", clip_on=False, **mark)
                grey = _marks(curve, point, "#555555")[label]
                keys[label] = Line2D([], [], linestyle="", label=label, **grey)
    byte_axis(axes, sizes, _subject(curves[0].case), zero_at)
    return [keys[label] for label in sorted(keys, key=str.lower)]


def _marks(curve: Curve, point: Point, colour: str) -> dict[str, dict[str, Any]]:
    marks: dict[str, dict[str, Any]] = {}
    steps, choice = point.case.is_ddp, curve.choice
    frame = {"color": colour, "markerfacecolor": "none", "markeredgewidth": 1.1, "zorder": 4}
    if point.case.chunking == ("default" if steps else "none"):
        label = _DEFAULT if steps else _SHARE if point.case.servers else _WHOLE
        marks[label] = frame | {"marker": "o", "markersize": 15}
    elif point.case.uneven_bytes:
        marks[_UNEVEN] = frame | {"marker": "D", "markersize": 8}
    elif steps and point.row.buckets == 1:
        marks[_SINGLE] = frame | {"marker": "s", "markersize": 11}
    if point.row.best and choice is not None:
        proven = choice.beats_baseline or choice.baseline in (None, choice.best)
        label = _BEST if proven else _UNPROVEN.format("default" if steps else _WHOLE)
        if point.case.is_strategy and choice.rival and not choice.proven_lead:
            proven, label = False, _UNPROVEN.format("others")
        star = {"marker": "*", "markersize": 12, "color": colour, "zorder": 5}
        marks[label] = star | {"markerfacecolor": colour if proven else "white"}
    return marks
