"""How training steps scale with the number of ranks."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import cast

from matplotlib.artist import Artist
from matplotlib.axes import Axes

from commbench.benchmarks.steps.spec import StepCase
from commbench.benchmarks.steps.summary import StepSummary
from commbench.render.plots import scaling
from commbench.render.plots.curves import Curve, swept
from commbench.render.plots.figures import Note, Panel, paged
from commbench.render.plots.style import draw_rates


def panels(curves: Sequence[Curve], note: Note) -> Iterator[Panel]:
    """At a fixed batch size per rank; for the points that leaves, at a fixed global batch size."""
    points = scaling.baseline_points(curve for curve in curves if isinstance(curve.case, StepCase))
    weak = swept(scaling.curves_across_runs(points, "world_size", scaling.over_ranks))
    drawn = {point.row for curve in weak for point in curve.points}
    strong = scaling.curves_across_runs(
        (point for point in points if point.row not in drawn),
        "world_size",
        lambda row: scaling.over_ranks(row) | {"shape": cast(StepSummary, row).global_batch_name},
    )
    draw = partial(scaling.draw_scaling, time_title="Step time", draw_rate=_throughput)
    return paged("scaling", 41, draw, weak + swept(strong))


def _throughput(axes: Axes, curves: Sequence[Curve]) -> list[Artist]:
    draw_rates(axes, curves, "samples_per_s", "Samples per second, all ranks")
    return []
