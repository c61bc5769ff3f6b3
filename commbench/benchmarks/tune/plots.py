"""What `tune` predicted for each bucket cap, and the steps that it then measured."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

from matplotlib.figure import SubFigure
from matplotlib.lines import Line2D

from commbench.benchmarks.tune.spec import TuneCase
from commbench.render.plots.curves import Curve, Point
from commbench.render.plots.figures import Note, Panel, paged
from commbench.render.plots.style import byte_axis, caption, line_style, time_axis, zero_place

_GRAY = "#555555"
_MEASURED: dict[str, Any] = {"markersize": 6.5, "linestyle": "", "zorder": 4}
_STAR: dict[str, Any] = {"marker": "*", "markersize": 17, "linestyle": "", "mfc": "none"}
_ASIDE = {"default": "default", "uneven": "uneven\ncaps", "other": "other\nsettings"}


def panels(curves: Sequence[Curve], note: Note) -> Iterator[Panel]:
    return paged("tune", 60, _draw, [one for one in curves if isinstance(one.case, TuneCase)])


def _draw(panel: SubFigure, curves: Sequence[Curve]) -> None:
    axes = panel.subplots()
    everything = [point for curve in curves for point in (*curve.predicted, *curve.points)]
    sizes = [point.x for point in everything if point.x and _on_axis(point)]
    zero_at = zero_place(sizes)
    # The default and uneven caps have no single size, so they are drawn to the right.
    step = min(sizes, default=1) / zero_at
    aside = {name: max(sizes, default=1) * step ** (0.7 + 0.6 * n) for n, name in enumerate(_ASIDE)}

    def place(point: Point, index: int) -> float:
        if _on_axis(point):
            return point.x or zero_at
        return float(aside[_kind(point)] * step ** (0.06 * (index - (len(curves) - 1) / 2)))

    for index, curve in enumerate(curves):
        style = line_style(index, curve)
        style["marker"] = ""
        color = style["color"]
        line = list(filter(_on_axis, curve.predicted))
        axes.plot([place(p, index) for p in line], [p.row.predicted_s or 0 for p in line], **style)
        for point in curve.predicted:
            if not _on_axis(point):
                at = place(point, index), point.row.predicted_s or 0
                axes.plot(*at, color=color, marker="_", markersize=22, markeredgewidth=1.6)
        for point in curve.points:
            row, x = point.row, place(point, index)
            axes.plot(x, row.time_s or 0, color=color, marker="o", **_MEASURED)
            if row.time_lo_s and row.time_hi_s:
                axes.vlines(x, row.time_lo_s, row.time_hi_s, color=color, alpha=0.3, linewidth=5)
            if changes := cast(TuneCase, point.case).changes:
                name = point.case.labels[changes[-1]]
                axes.annotate(name, (x, row.time_s), (12, -3), textcoords="offset points", size=8)
            if row.value("recommended"):
                axes.plot(x, row.time_s or 0, color=color, **_STAR)
    used = set(map(_kind, everything))
    named = {x: _ASIDE[name] for name, x in aside.items() if name in used}
    byte_axis(axes, sizes, "Bucket size", zero_at, named)
    times_s = [time_s for p in everything for time_s in (p.row.time_s, p.row.predicted_s) if time_s]
    time_axis(axes, times_s, "Step time")
    keys = [
        Line2D([], [], color=_GRAY, label="lines are predicted"),
        Line2D([], [], color=_GRAY, marker="o", label="dots are measured", **_MEASURED),
        Line2D([], [], color=_GRAY, label="recommended", **_STAR),
    ]
    caption(panel, "Predicted and measured step time vs. bucket size", curves, keys, marker="")


def _on_axis(point: Point) -> bool:
    return _kind(point) not in _ASIDE


def _kind(point: Point) -> str:
    return "other" if cast(TuneCase, point.case).changes else point.case.chunking
