"""The style, axes and captions that all figures share."""

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, NullFormatter, NullLocator

from commbench.render.plots.curves import Curve, Point, name_curves
from commbench.text.numbers import format_bytes
from commbench.text.wording import printable

# Okabe and Ito's colors, which stay apart under color blindness.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#7F7F7F")
MARKERS = "os^vP<>X"
FIGURE_WIDTH_INCHES = 10.0
MAX_BYTE_TICKS = 7

RC: dict[Any, Any] = {
    "font.size": 10,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#E6E6E6",
    "xtick.labelsize": 8.5,
    "ytick.labelsize": 8.5,
    "legend.fontsize": 9,
    "legend.frameon": False,
    "figure.constrained_layout.h_pad": 0.07,
    "figure.constrained_layout.w_pad": 0.1,
    "savefig.dpi": 170,
    # Users' labels must not be interpreted as math or TeX.
    "text.parse_math": False,
    "text.usetex": False,
    # Keeps text editable. Publishers accept TrueType fonts, but often not Type 3.
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
}

# A point's value with its interval.
Interval = tuple[float | None, float | None, float | None]


def line_style(index: int, curve: Curve) -> dict[str, Any]:
    return {
        "color": COLORS[index],
        "marker": MARKERS[index],
        "markersize": 4.5,
        "linewidth": 1.6,
        "linestyle": "--" if curve.case.emulated else "-",
    }


def draw_line(
    axes: Axes,
    xs: Sequence[float],
    estimates: Sequence[Interval],
    style: dict[str, Any],
) -> None:
    """A line with its interval as a band, which has a gap where an interval is missing."""
    values, lows, highs = (
        [math.nan if value is None else value for value in column]
        for column in zip(*estimates, strict=True)
    )
    axes.plot(xs, values, clip_on=False, **style)
    if len(xs) > 1:
        axes.fill_between(xs, lows, highs, color=style["color"], alpha=0.16, linewidth=0)
    else:
        axes.vlines(xs, lows, highs, color=style["color"], alpha=0.3, linewidth=5)


def draw_lines(axes: Axes, curves: Sequence[Curve], estimate: Callable[[Point], Interval]) -> None:
    for index, curve in enumerate(curves):
        xs = [point.x for point in curve.points]
        draw_line(axes, xs, list(map(estimate, curve.points)), line_style(index, curve))


def draw_rates(axes: Axes, curves: Sequence[Curve], key: str, title: str) -> None:
    """Draws a quantity per second, with an interval derived from the time's."""

    def estimate(point: Point) -> Interval:
        row, rate = point.row, point.row.value(key)
        if not (rate and row.time_lo_s):
            return rate, None, None
        return rate, rate * row.time_s / row.time_hi_s, rate * row.time_s / row.time_lo_s

    draw_lines(axes, curves, estimate)
    axes.set_ylim(0, max(axes.get_ylim()[1] * 1.03, 0))
    axes.set_ylabel(title)


def draw_times(axes: Axes, curves: Sequence[Curve], title: str) -> None:
    draw_lines(axes, curves, time_estimate)
    time_axis(axes, times_of(curves), title)


def time_estimate(point: Point) -> Interval:
    return point.row.time_s, point.row.time_lo_s, point.row.time_hi_s


def times_of(curves: Sequence[Curve]) -> list[float]:
    return [point.row.time_s for curve in curves for point in curve.points]


def zero_place(sizes: Sequence[int]) -> float:
    """A log axis cannot show a cap of 0, so it is drawn one step left of the smallest size."""
    low, high = min(sizes, default=1), max(sizes, default=1)
    return float(low / max((high / low) ** 0.25, 2))


def byte_axis(
    axes: Axes,
    sizes: Sequence[int],
    title: str,
    zero_at: float | None = None,
    named: Mapping[float, str] | None = None,
    most_ticks: int = MAX_BYTE_TICKS,
) -> None:
    """Ticks at powers of two, such as 1 MiB and 4 MiB. `zero_at` is where a cap of 0 is drawn."""
    axes.set_xscale("log", base=2)
    ticks: list[float] = []
    if sizes:
        powers = [round(math.log2(size)) for size in sizes]
        span = range(min(powers), max(powers) + 1)
        stride = math.ceil(len(span) / (most_ticks - (zero_at is not None)))
        # Picks the ticks that coincide with the most measured sizes.
        spacings = (span[start::stride] for start in range(stride))
        chosen = max(spacings, key=lambda ticks: sum(power in ticks for power in powers))
        ticks = [2.0**power for power in chosen]
    labels = [format_bytes(tick) for tick in ticks]
    if zero_at is not None:
        if sizes:
            gap = math.sqrt(zero_at * min(sizes))
            along_axis = axes.get_xaxis_transform()
            axes.text(gap, 0, "//", transform=along_axis, ha="center", va="center")
        ticks, labels = [*ticks, zero_at], [*labels, "0 (per\ntensor)"]
    named = named or {}
    axes.set_xticks([*ticks, *named], [*labels, *named.values()])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel(title)


def time_axis(axes: Axes, times_s: Sequence[float], title: str) -> None:
    spread = max(times_s) / min(times_s)
    if spread > 8:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if spread < 300 else (1,)))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.yaxis.set_major_formatter(_time_tick)
        axes.set_ylabel(title)
    else:
        unit, scale = time_unit(max(times_s))
        axes.yaxis.set_major_formatter(lambda value, position: f"{value / scale:g}")
        # From zero, so that a small difference looks small.
        axes.set(ylim=(0, axes.get_ylim()[1] * 1.03), ylabel=f"{title} ({unit})")


def _time_tick(time_s: float, position: float) -> str:
    unit, scale = time_unit(time_s)
    return f"{time_s / scale:g} {unit}"


def time_unit(time_s: float) -> tuple[str, float]:
    if time_s >= 0.9999:
        return "s", 1.0
    return ("ms", 1e-3) if time_s >= 0.9999e-3 else ("\N{MICRO SIGN}s", 1e-6)


def heading(panel: SubFigure, title: str, settings: str) -> None:
    settings = fitted(settings, 125)
    panel.suptitle(title, x=0.01, ha="left", fontweight="bold", fontsize=12)
    # An empty title on the first axes makes the layout reserve room for the settings.
    panel.axes[0].set_title(" " + "\n" * settings.count("\n"), pad=10)
    panel.axes[0].annotate(
        settings,
        (0.01, 1),
        xycoords=(panel.transSubfigure, "axes fraction"),
        xytext=(0, 12),
        textcoords="offset points",
        fontsize=9,
        color="#444444",
        annotation_clip=False,
        in_layout=False,
    )


def caption(
    panel: SubFigure, title: str, curves: Sequence[Curve], keys: Sequence[Artist], **look: Any
) -> None:
    """The title with the shared settings above, and the legend below."""
    common, names = name_curves(curves)
    names = [name + _overlap_remark(curve) for name, curve in zip(names, curves, strict=True)]
    is_measured = not all(curve.run.is_imported for curve in curves)
    heading(panel, title, f"{common}. Medians with 95% intervals." if is_measured else f"{common}.")
    lines = [
        Line2D([], [], **line_style(index, curve) | look) for index, curve in enumerate(curves)
    ]
    labels = [*(fitted(name, 120) for name in names), *(str(key.get_label()) for key in keys)]
    columns = max(min(len(labels), 130 // (max(map(len, labels)) + 8)), 1)
    # Labels are set afterward, because a legend drops those that start with an underscore.
    legend = panel.legend(
        [*lines, *keys], ["-"] * len(labels), loc="outside lower center", ncols=columns
    )
    for text, name in zip(legend.get_texts(), labels, strict=True):
        text.set_text(name)


def _overlap_remark(curve: Curve) -> str:
    if all(point.row.comm_negligible for point in curve.points):
        return "; communication is negligible"
    return "; overlap too uncertain to read" if curve.is_noise else ""


def finish_timeline(
    panel: SubFigure, curve: Curve, end_s: float, title: str, remark: str, fills: Mapping[str, str]
) -> None:
    """The time axis, heading and legend of a figure with one row per rank or setting."""
    axes, (unit, scale) = panel.axes[0], time_unit(end_s)
    axes.tick_params(axis="y", length=0)
    axes.grid(visible=False, axis="y")
    axes.set(xlim=(0, 1.01 * end_s / scale), xlabel=f"Time since the start of the step ({unit})")
    common, (link,) = name_curves([curve])
    heading(panel, title, f"{link}, {common}. {remark}")
    keys = [Patch(color=color, label=name) for name, color in fills.items()]
    panel.legend(handles=keys, loc="outside lower center", ncols=len(keys))


def fitted(text: str, width: int) -> str:
    return textwrap.fill(printable(text), width, max_lines=3, placeholder=" ...")
