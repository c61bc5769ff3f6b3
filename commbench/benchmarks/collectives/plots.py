"""Time and bus bandwidth against message size."""

from __future__ import annotations

from collections.abc import Sequence

from matplotlib.figure import SubFigure

from commbench.render.plots.curves import Curve
from commbench.render.plots.style import (
    byte_axis,
    caption,
    draw_expected_rates,
    draw_line,
    line_style,
    rate_figures,
    time_axis,
    time_figures,
)


def draw_sizes(panel: SubFigure, curves: Sequence[Curve]) -> None:
    time_axes, bandwidth_axes = panel.subplots(1, 2)
    points = [point for curve in curves for point in curve.points]
    for axes, figures_of in ((time_axes, time_figures), (bandwidth_axes, rate_figures)):
        for index, curve in enumerate(curves):
            xs = [point.x_bytes for point in curve.points]
            draw_line(axes, xs, list(map(figures_of, curve.points)), line_style(index, curve))
        byte_axis(axes, [point.x_bytes for point in points], "Message size")
    time_axis(time_axes, [point.row.time_s or 0.0 for point in points], "Time")
    keys = draw_expected_rates(bandwidth_axes, curves)
    bandwidth_axes.set_ylim(0, max(bandwidth_axes.get_ylim()[1] * 1.03, 0))
    bandwidth_axes.set_ylabel("Bus bandwidth (GB/s)")
    caption(panel, "Time and bus bandwidth against message size", curves, keys)
