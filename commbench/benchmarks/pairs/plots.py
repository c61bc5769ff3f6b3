"""Bandwidth and latency between every two hosts or ranks, as matrices."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from commbench.benchmarks.pairs.analysis import Pair, PairSet
from commbench.core.collectives import PAIRS
from commbench.core.text import counted, printable
from commbench.core.units import format_bytes, significant
from commbench.render.plots.style import FIGURE_WIDTH_INCHES, heading

MAX_NAMED_ENDS = 48
_ALARM = "#D55E00"


def matrix_figure(found: PairSet) -> Figure:
    measures: dict[str, Callable[[Pair], float | None]] = {
        "Bus bandwidth (GB/s)": lambda pair: pair.busbw_gb_s,
        "Latency (\N{MICRO SIGN}s)": lambda pair: pair.latency_s and 1e6 * pair.latency_s,
    }
    shown = [item for item in measures.items() if any(map(item[1], found.pairs))]
    shown = shown or list(measures.items())[:1]
    is_large = len(found.ends) > 8
    height = 1.2 + (7.2 * len(shown) if is_large else 4.0)
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, height), layout="constrained")
    (panel,) = figure.subfigures(1, 1, squeeze=False).flat
    shape = (len(shown), 1) if is_large else (1, len(shown))
    for axes, (title, measure) in zip(
        panel.subplots(*shape, squeeze=False).flat, shown, strict=True
    ):
        _draw_matrix(axes, found, title, measure)
    heading(panel, "Every pair", _settings(found))
    keys = [
        Patch(fill=False, edgecolor=_ALARM, linewidth=2, label="slow"),
        Line2D([], [], linestyle="", marker="x", color=_ALARM, mew=2, label="failed or wrong"),
        Patch(facecolor="white", edgecolor="#BBBBBB", label="not measured"),
    ]
    panel.legend(handles=keys, loc="outside lower center", ncols=len(keys))
    return figure


def _draw_matrix(
    axes: Axes, found: PairSet, title: str, measure: Callable[[Pair], float | None]
) -> None:
    count, place = len(found.ends), {end: index for index, end in enumerate(found.ends)}
    values = np.full((count, count), np.nan)
    for pair in found.pairs:
        a, b = (place[end] for end in pair.ends)
        values[a, b] = values[b, a] = measure(pair) or np.nan
        for x, y in ((a, b), (b, a)):
            if any(row.status in ("failed", "wrong") for row in pair.rows):
                axes.plot(x, y, "x", color=_ALARM, mew=2, markersize=min(200 / count, 12))
                values[y, x] = np.nan
            if pair in found.shortfalls:
                frame = Rectangle((x - 0.5, y - 0.5), 1, 1, fill=False, ec=_ALARM, zorder=3)
                axes.add_patch(frame).set_linewidth(min(40 / count, 2))
    most = float(np.nan_to_num(values).max()) or 1.0
    # From zero, so that pairs that are nearly alike look so.
    image = axes.imshow(values, cmap="viridis", vmin=0, vmax=most, aspect="auto")
    axes.figure.colorbar(image, ax=axes, label=title, shrink=0.85)
    for y, x in np.argwhere(np.isfinite(values)) if count <= 20 else ():
        colour = "black" if values[y, x] > 0.6 * most else "white"
        text = significant(values[y, x])
        axes.text(x, y, text, ha="center", va="center", fontsize=7.5, color=colour)
    ticks = range(0, count, math.ceil(count / MAX_NAMED_ENDS))
    has_hosts = len({end.host for end in found.ends}) > 1
    names = [end.name if has_hosts else f"rank {end.rank}" for end in found.ends]
    names = [printable(name if len(name) <= 28 else f"...{name[-25:]}") for name in names]
    axes.set_xticks(ticks, names[:: ticks.step], rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(ticks, names[:: ticks.step])
    axes.grid(visible=False)


def _settings(found: PairSet) -> str:
    first = found.first
    sizes = sorted({row.size_bytes for pair in found.pairs for row in pair.largest})
    span = " to ".join(dict.fromkeys(map(format_bytes, sizes[:1] + sizes[-1:])))
    parts = [
        *dict.fromkeys(pair.run.label for pair in found.pairs),
        "both ends sending at once" if first.benchmark == PAIRS else first.benchmark,
        counted(len(found.pairs), "pair"),
        f"{first.link} (emulated)" if first.emulated else "native link",
        f"{first.backend} on {first.device}",
        span and f"bandwidth at {span}",
        "imported" * found.pairs[0].run.is_imported,
    ]
    return ", ".join(filter(None, parts)) + "."
