"""The figures of a DDP step: over bucket size, over batch size, and as a timeline."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from matplotlib.figure import SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from commbench.analysis.summary import Summary
from commbench.benchmarks.ddp.spec import DdpCase
from commbench.benchmarks.ddp.timeline_plot import draw_timeline, timelines_of
from commbench.render.plots import style
from commbench.render.plots.curves import Curve, Point, Traits, swept
from commbench.render.plots.figures import Note, Panel, paged
from commbench.render.plots.scaling import baseline_points, count_axis, curves_across_runs
from commbench.render.plots.style import Interval
from commbench.render.plots.sweeps import draw_overlap

TIMELINES_PER_PAGE = 2
_PARTS: dict[str, dict[str, Any]] = {
    "compute_s": {"label": "compute alone", "linestyle": "-.", "linewidth": 1},
    "comm_s": {"label": "communication alone", "linestyle": ":", "linewidth": 1.4},
}


def panels(curves: Sequence[Curve], note: Note) -> Iterator[Panel]:
    if not any(curve.case.measures_exposure or curve.run.is_imported for curve in curves):
        note("No overlap data yet. For the overlap curves, run: commbench ddp-step --model 60m")
    own = [curve for curve in curves if isinstance(curve.case, DdpCase)]
    steps = [curve for curve in own if curve.case.measures_overlap]
    # A single rank exposes no communication.
    points = baseline_points(curve for curve in steps if len(curve.run.ranks) > 1)
    batches = swept(curves_across_runs(points, "batch", _over_batches))
    # A run with a single cap has no curve over caps, if it is on a curve over batch sizes.
    drawn = {point.row for curve in batches for point in curve.points}
    over_caps = [one for one in steps if len(one.points) > 1 or one.points[0].row not in drawn]
    yield from paged("overlap", 10, draw_overlap, over_caps)
    yield from paged("batch", 50, _draw_batches, batches)
    for index, curve in enumerate(filter(timelines_of, sorted(own, key=lambda c: c not in steps))):
        page = index // TIMELINES_PER_PAGE
        yield Panel("timeline", 80, page, 4.1, partial(draw_timeline, curve=curve))


def _over_batches(row: Summary) -> Traits:
    seq = row.value("seq")
    return {"shape": f"sequence length {seq}" if seq else None}


def _draw_batches(panel: SubFigure, curves: Sequence[Curve]) -> None:
    time_axes, share_axes = panel.subplots(1, 2)
    style.draw_lines(time_axes, curves, style.time_estimate)
    style.draw_lines(share_axes, curves, _exposed_share)
    times_s = style.times_of(curves)
    for color, curve in zip(style.COLORS, curves, strict=False):
        for key, look in _PARTS.items():
            part_s = [getattr(point.row, key) for point in curve.points]
            time_axes.plot([point.x for point in curve.points], part_s, color=color, **look)
            times_s += part_s
    for axes in (time_axes, share_axes):
        count_axis(axes, curves, "Batch size per rank")
    style.time_axis(time_axes, times_s, "Step time")
    bottom, top = share_axes.get_ylim()
    share_axes.set_ylim(min(bottom, 0), max(top, 1))
    share_axes.yaxis.set_major_formatter(PercentFormatter(1.0, decimals=0))
    share_axes.set_ylabel("Exposed communication / step time")
    keys = [Line2D([], [], color="#555555", **look) for look in _PARTS.values()]
    style.caption(panel, "Compute and communication vs. batch size", curves, keys)


def _exposed_share(point: Point) -> Interval:
    """Its interval follows from the overlap's."""
    row = point.row
    if row.exposed_s is None or not (row.time_s and row.comm_s):
        return None, None, None
    low, high = (
        None if end is None else (1 - end) * row.comm_s / row.time_s
        for end in (row.overlap_hi, row.overlap_lo)
    )
    return row.exposed_s / row.time_s, low, high
