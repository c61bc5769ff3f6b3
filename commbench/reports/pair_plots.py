"""Bandwidth and latency between every two hosts or ranks, as matrices."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from commbench.core.results import Run
from commbench.diagnosis.pairs import Pair, PairSet, is_pairs_run, pair_sets
from commbench.render.plots.figures import Panel
from commbench.render.plots.style import heading
from commbench.text.numbers import format_bytes, significant
from commbench.text.wording import counted, joined, printable

# Runs on this many pairs of hosts are drawn as a matrix.
MIN_MATRIX_PAIRS = 3
MAX_SMALL_ENDS, MAX_NAMED_ENDS = 8, 48
_ALARM = "#D55E00"
_MEASURES: dict[str, Callable[[Pair], float | None]] = {
    "Bus bandwidth (GB/s)": lambda pair: pair.busbw_gb_s,
    "Latency (\N{MICRO SIGN}s)": lambda pair: pair.latency_s and 1e6 * pair.latency_s,
}


def pair_panels(runs: Sequence[Run]) -> tuple[list[Panel], list[Run]]:
    """Also returns the other runs. A curve for each pair would fill dozens of pages."""
    sets = [
        one for one in pair_sets(runs) if one.pairs[0].between or len(one.pairs) >= MIN_MATRIX_PAIRS
    ]
    panels = []
    for page, found in enumerate(sets):
        shown = [item for item in _MEASURES.items() if any(map(item[1], found.pairs))]
        shown = shown or list(_MEASURES.items())[:1]
        height = 1.2 + (7.2 * len(shown) if len(found.ends) > MAX_SMALL_ENDS else 4.0)
        panels.append(Panel("pairs", 0, page, height, partial(_draw, found=found, shown=shown)))
    drawn = {pair.run for found in sets for pair in found.pairs}
    return panels, [run for run in runs if run not in drawn and not is_pairs_run(run)]


def _draw(
    panel: SubFigure, found: PairSet, shown: list[tuple[str, Callable[[Pair], float | None]]]
) -> None:
    shape = (len(shown), 1) if len(found.ends) > MAX_SMALL_ENDS else (1, len(shown))
    grid = panel.subplots(*shape, squeeze=False)
    for axes, (title, measure) in zip(grid.flat, shown, strict=True):
        _draw_matrix(axes, found, title, measure)
    heading(panel, "Every pair", _settings(found))
    keys = [
        Patch(fill=False, edgecolor=_ALARM, linewidth=2, label="slow"),
        Line2D([], [], linestyle="", marker="x", color=_ALARM, mew=2, label="failed or wrong"),
        Patch(facecolor="white", edgecolor="#BBBBBB", label="not measured"),
    ]
    panel.legend(handles=keys, loc="outside lower center", ncols=len(keys))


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
    # From zero, so that similar pairs get similar colors.
    image = axes.imshow(values, cmap="viridis", vmin=0, vmax=most, aspect="auto")
    axes.figure.colorbar(image, ax=axes, label=title, shrink=0.85)
    for y, x in np.argwhere(np.isfinite(values)) if count <= 20 else ():
        color = "black" if values[y, x] > 0.6 * most else "white"
        text = significant(values[y, x])
        axes.text(x, y, text, ha="center", va="center", fontsize=7.5, color=color)
    ticks = range(0, count, math.ceil(count / MAX_NAMED_ENDS))
    has_hosts = len({end.host for end in found.ends}) > 1
    names = [end.name if has_hosts else f"rank {end.rank}" for end in found.ends]
    names = [printable(name if len(name) <= 28 else f"...{name[-25:]}") for name in names]
    axes.set_xticks(ticks, names[:: ticks.step], rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(ticks, names[:: ticks.step])
    axes.grid(visible=False)


def _settings(found: PairSet) -> str:
    first = found.first
    sizes = sorted({row.case.size_bytes for pair in found.pairs for row in pair.largest})
    span = " to ".join(dict.fromkeys(map(format_bytes, sizes[:1] + sizes[-1:])))
    parts = [
        *dict.fromkeys(pair.run.label for pair in found.pairs),
        "both ends sending at once" if found.pairs[0].between else first.case.benchmark,
        counted(len(found.pairs), "pair"),
        first.traits["link"],
        f"{first.world.backend} on {first.world.device}",
        span and f"bandwidth at {span}",
        first.run.is_imported and "imported",
    ]
    return f"{joined(*parts)}."
