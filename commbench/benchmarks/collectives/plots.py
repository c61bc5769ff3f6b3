"""The figures of collectives: over message size, chunk size and the number of ranks."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.lines import Line2D

from commbench.benchmarks.collectives.case import CollectiveCase
from commbench.core.results import Run
from commbench.core.units import format_rate
from commbench.render.benchmark_row import BenchmarkRow
from commbench.render.plots import scaling, style
from commbench.render.plots.curves import (
    Curve,
    Point,
    Traits,
    curve_traits,
    in_order,
    run_setting,
    swept,
)
from commbench.render.plots.figures import Note, Panel, paged
from commbench.render.plots.sweeps import draw_overlap, draw_sweeps
from commbench.text.numbers import format_bytes

# How many of a sweep's message sizes get a scaling curve.
MAX_SCALING_SIZES = 4


def panels(curves: Sequence[Curve], note: Note) -> Iterator[Panel]:
    own = [curve for curve in curves if isinstance(curve.case, CollectiveCase)]
    alone = [curve for curve in own if not curve.case.measures_overlap]
    overlapped = [curve for curve in own if curve.case.measures_overlap]
    # Next to a run's chunk sweep, the sizes that it timed in only one way would be clutter.
    swept_runs = {curve.run for curve in swept(overlapped)}
    kept = [curve for curve in overlapped if len(curve.points) > 1 or curve.run not in swept_runs]
    if len(kept) < len(overlapped):
        note("Message sizes with no chunk sweep of their own are left out of the overlap figure.")
    sized = [curve for curve in alone if curve.case.size_bytes]
    yield from paged("overlap", 11, draw_overlap, kept, time_title="Time with compute")
    yield from paged("message-size", 20, _draw_sizes, size_curves(sized))
    yield from paged("chunk-size", 30, _draw_chunk_times, swept(sized))
    yield from paged("scaling", 40, _draw_scaling, _scaling_curves(alone))


def size_curves(sweeps: Iterable[Curve]) -> list[Curve]:
    """The same points over message size: a curve for each chunk size that several sizes share."""
    lines: dict[Hashable, dict[int, Point]] = defaultdict(dict)
    # A single point is left to the figure over chunk size, if it has a curve there.
    wanted: dict[Hashable, Run] = {}
    for curve in sweeps:
        # A suite that was resumed has one sweep in several runs.
        source = (curve.run.suite_id, run_setting(curve.run)) if curve.run.suite_id else curve.run
        for point in curve.points:
            shared, size_bytes = point.case.unsized(), point.case.size_bytes
            key = source, shared
            lines[key][size_bytes] = replace(point, x=size_bytes)
            if len(lines[key]) > 1 or len(curve.points) == 1 or shared.chunking == "none":
                wanted[key] = curve.run
    return [
        Curve(wanted[key], in_order(line.values()), overrides={"subject": None})
        for key, line in lines.items()
        if key in wanted
    ]


def _scaling_curves(sweeps: Iterable[Curve]) -> list[Curve]:
    """For a few sizes, spread evenly from the smallest to the largest."""

    def overrides(row: BenchmarkRow) -> Traits:
        # The real size depends on the number of ranks.
        size_bytes = row.case.requested_bytes
        return scaling.over_ranks(row) | {
            "subject": format_bytes(size_bytes) if size_bytes else None
        }

    by_setting = defaultdict(list)
    for curve in scaling.curves_across_runs(
        scaling.baseline_points(sweeps), "world_size", overrides
    ):
        # A case with no size has no other figure.
        if len(curve.points) > 1 or not curve.case.size_bytes:
            by_setting[tuple((curve_traits(curve) | {"subject": None}).items())].append(curve)
    kept = []
    for curves in by_setting.values():
        curves.sort(key=lambda curve: curve.case.size_bytes)
        indices = np.linspace(0, len(curves) - 1, min(len(curves), MAX_SCALING_SIZES)).round()
        kept += [curves[int(index)] for index in indices]
    return kept


def _draw_scaling(panel: SubFigure, curves: Sequence[Curve]) -> None:
    has_rate = any(point.row.value("busbw_gb_s") for curve in curves for point in curve.points)
    scaling.draw_scaling(panel, curves, "Time", _draw_bandwidths if has_rate else None)


def _draw_sizes(panel: SubFigure, curves: Sequence[Curve]) -> None:
    time_axes, bandwidth_axes = panel.subplots(1, 2)
    style.draw_times(time_axes, curves, "Time")
    keys = _draw_bandwidths(bandwidth_axes, curves)
    for axes in (time_axes, bandwidth_axes):
        style.byte_axis(
            axes, [point.x for curve in curves for point in curve.points], "Message size"
        )
    style.caption(panel, "Time and bus bandwidth vs. message size", curves, keys)


def _draw_chunk_times(panel: SubFigure, curves: Sequence[Curve]) -> None:
    axes = panel.subplots()
    keys = draw_sweeps(axes, curves, style.time_estimate)
    style.time_axis(axes, style.times_of(curves), "Total time")
    style.caption(panel, "Total time vs. chunk size", curves, keys)


def _draw_bandwidths(axes: Axes, curves: Sequence[Curve]) -> list[Artist]:
    """With a line at each expected rate. Returns keys for the legend."""
    style.draw_rates(axes, curves, "busbw_gb_s", "Bus bandwidth (GB/s)")
    look: dict[str, Any] = {"color": "#555555", "linestyle": ":", "linewidth": 1.2}
    keys: list[Artist] = []
    # A line far above the curves would squeeze them against the axis.
    reach_gb_s = 3 * axes.get_ylim()[1]
    rates_bit_s = sorted(
        {one.row.expect_bit_s or 0 for curve in curves for one in curve.points} - {0}
    )
    for rate_bit_s in rates_bit_s:
        label = f"expected: {format_rate(rate_bit_s)} = {rate_bit_s / 8e9:.4g} GB/s"
        if rate_bit_s / 8e9 <= reach_gb_s:
            axes.axhline(rate_bit_s / 8e9, **look)
            axes.set_ylim(0, max(axes.get_ylim()[1], 1.08 * rate_bit_s / 8e9))
        else:
            label += ", off the scale"
        keys.append(Line2D([], [], label=label, **look))
    return keys
