"""Figures against the number of ranks, and against the batch size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator, PercentFormatter

from commbench.core.results import Run
from commbench.render.plots.across import place
from commbench.render.plots.curves import Curve, Point
from commbench.render.plots.style import (
    Figures,
    caption,
    draw_expected_rates,
    draw_line,
    line_style,
    rate_figures,
    time_axis,
    time_figures,
)

_PARTS: dict[str, dict[str, Any]] = {
    "compute_s": {"label": "compute alone", "linestyle": "-.", "linewidth": 1},
    "comm_s": {"label": "communication alone", "linestyle": ":", "linewidth": 1.4},
}


def draw_scaling(panel: SubFigure, curves: Sequence[Curve]) -> None:
    steps = curves[0].case.is_step
    points = [point for curve in curves for point in curve.points]
    rate = "samples_per_s" if steps else "busbw_gb_s"
    has_rate = any(getattr(point.row, rate) for point in points)
    time_axes, *rate_axes = panel.subplots(1, 1 + has_rate, squeeze=False).flat
    for index, curve in enumerate(curves):
        xs, style = _places(curve), line_style(index, curve)
        draw_line(time_axes, xs, list(map(time_figures, curve.points)), style)
        for axes in rate_axes:
            draw_line(axes, xs, [rate_figures(point, rate) for point in curve.points], style)
    _count_axis(time_axes, curves, "Ranks")
    time_axis(time_axes, [p.row.time_s or 0.0 for p in points], "Step time" if steps else "Time")
    keys: list[Artist] = []
    for axes in rate_axes:
        _count_axis(axes, curves, "Ranks")
        keys += [] if steps else draw_expected_rates(axes, curves)
        axes.set_ylim(0, axes.get_ylim()[1] * 1.03)
        axes.set_ylabel("Samples a second, all ranks" if steps else "Bus bandwidth (GB/s)")
    if room := min(filter(None, (_ranks_with_own_cores(one.run) for one in curves)), default=0):
        for axes in (time_axes, *rate_axes):
            left, right = axes.get_xlim()
            crowded = axes.axvspan(max(room + 0.5, left), right, color="#00000010", linewidth=0)
            axes.set_xlim(left, right)
        crowded.set_label("ranks share cores")
        keys.append(crowded)
    caption(panel, "Scaling with the number of ranks", curves, keys)


def _ranks_with_own_cores(run: Run) -> int | None:
    """How many its cores have room for, if it had more ranks than that."""
    cores = {(rank.host, core) for rank in run.ranks for core in rank.cores or ()}
    room = len(cores) // run.world.threads
    return room if 0 < room < len(run.ranks) else None


def draw_batches(panel: SubFigure, curves: Sequence[Curve]) -> None:
    time_axes, share_axes = panel.subplots(1, 2)
    times_s = []
    for index, curve in enumerate(curves):
        xs, style = _places(curve), line_style(index, curve)
        draw_line(time_axes, xs, list(map(time_figures, curve.points)), style)
        for key, look in _PARTS.items():
            part_s = [getattr(point.row, key) for point in curve.points]
            time_axes.plot(xs, part_s, color=style["color"], **look)
            times_s += part_s
        draw_line(share_axes, xs, list(map(_exposed_share, curve.points)), style)
        times_s += [point.row.time_s for point in curve.points]
    for axes in (time_axes, share_axes):
        _count_axis(axes, curves, "Samples a rank")
    time_axis(time_axes, times_s, "Step time")
    bottom, top = share_axes.get_ylim()
    share_axes.set_ylim(min(bottom, 0), max(top, 1))
    share_axes.yaxis.set_major_formatter(PercentFormatter(1.0, decimals=0))
    share_axes.set_ylabel("Exposed share of the step")
    keys = [Line2D([], [], color="#555555", **look) for look in _PARTS.values()]
    caption(panel, "Compute and communication against batch size", curves, keys)


def _exposed_share(point: Point) -> Figures:
    """The interval is the overlap's, carried over."""
    row = point.row
    if row.exposed_s is None or not (row.time_s and row.comm_s):
        return None, None, None
    low, high = (
        None if end is None else (1 - end) * row.comm_s / row.time_s
        for end in (row.overlap_hi, row.overlap_lo)
    )
    return row.exposed_s / row.time_s, low, high


def _places(curve: Curve) -> list[int]:
    return [place(point, curve.over) for point in curve.points]


def _count_axis(axes: Axes, curves: Sequence[Curve], title: str) -> None:
    counts = sorted({count for curve in curves for count in _places(curve)})
    axes.set_xscale("log", base=2)
    axes.set_xticks(counts, list(map(str, counts)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel(title)
