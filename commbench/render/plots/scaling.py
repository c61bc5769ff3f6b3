"""Curves across runs, such as those that differ only in the number of ranks."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.ticker import NullLocator

from commbench.core.results import Run
from commbench.host.topology import host_family
from commbench.render.benchmark_row import BenchmarkRow
from commbench.render.plots.curves import Curve, Point, Traits, curve_traits, in_order
from commbench.render.plots.style import caption, draw_times

# Draws a rate on its axes, and returns keys for the legend.
DrawRate = Callable[[Axes, Sequence[Curve]], list[Artist]]


def baseline_points(curves: Iterable[Curve]) -> list[Point]:
    """Oldest first: the baseline of each sweep, or all of its points if it has none."""
    points: list[Point] = []
    for curve in sorted(curves, key=lambda curve: curve.run.order):
        points += [point for point in curve.points if point.case.is_baseline] or curve.points
    return points


def curves_across_runs(
    points: Iterable[Point], x_key: str, overrides: Callable[[BenchmarkRow], Traits]
) -> list[Curve]:
    """Joins the points whose traits are equal once they are overridden. `x_key` is a row's key."""
    lines: dict[Hashable, dict[int, Curve]] = defaultdict(dict)
    for row in (point.row for point in points):
        x = row.value(x_key)
        alone = Curve(row.run, (Point(x, row),), overrides=overrides(row))
        # Of two runs at one x, the later stays.
        lines[tuple(curve_traits(alone).items()), row.case.requested_bytes][x] = alone
    return [
        replace(line[max(line)], points=in_order(one.points[0] for one in line.values()))
        for line in lines.values()
    ]


def over_ranks(row: BenchmarkRow) -> Traits:
    """The overrides for a curve over ranks. Only host names tell two clusters' logs apart."""
    patterns = {host_family(host, number="*") for host in row.run.hosts}
    is_cluster = row.run.is_imported and len(patterns) == 1
    return {"ranks": None, "hosts": f"hosts {patterns.pop()}" if is_cluster else None}


def draw_scaling(
    panel: SubFigure, curves: Sequence[Curve], time_title: str, draw_rate: DrawRate | None
) -> None:
    time_axes, *rate_axes = panel.subplots(1, 2 if draw_rate else 1, squeeze=False).flat
    draw_times(time_axes, curves, time_title)
    keys = draw_rate(rate_axes[0], curves) if draw_rate else []
    for axes in (time_axes, *rate_axes):
        count_axis(axes, curves, "Ranks")
    if room := min(filter(None, (_ranks_with_own_cores(one.run) for one in curves)), default=0):
        for axes in (time_axes, *rate_axes):
            left, right = axes.get_xlim()
            crowded = axes.axvspan(max(room + 0.5, left), right, color="#00000010", linewidth=0)
            axes.set_xlim(left, right)
        crowded.set_label("ranks share cores")
        keys.append(crowded)
    caption(panel, "Scaling with the number of ranks", curves, keys)


def _ranks_with_own_cores(run: Run) -> int | None:
    """The number of ranks that its cores are enough for, if it had more ranks than that."""
    cores = {(rank.host, core) for rank in run.ranks for core in rank.cores or ()}
    room = len(cores) // run.world.threads
    return room if 0 < room < len(run.ranks) else None


def count_axis(axes: Axes, curves: Sequence[Curve], title: str) -> None:
    counts = sorted({point.x for curve in curves for point in curve.points})
    axes.set_xscale("log", base=2)
    axes.set_xticks(counts, list(map(str, counts)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel(title)
