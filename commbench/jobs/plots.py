"""A job's figures: its timeline, and the predicted overlap vs. bucket size."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.ticker import PercentFormatter

from commbench.core.results import Result
from commbench.core.units import NATIVE
from commbench.jobs.buckets import predicted_caps
from commbench.jobs.record import Job
from commbench.jobs.straggler import straggler_of
from commbench.jobs.timeline_plot import timeline_panel
from commbench.render.plots import style
from commbench.render.plots.figures import Panel
from commbench.render.plots.style import heading
from commbench.text.wording import counted, joined
from commbench.tuning.caps import largest_cap_bytes

BLUE, ORANGE = style.COLORS[:2]
RING: dict[str, Any] = {"marker": "o", "markersize": 14, "markerfacecolor": "none", "linestyle": ""}


def job_panels(job: Job, step: str) -> Iterator[Panel]:
    yield timeline_panel(job, step, job_name(job, job.link))
    if predicted_caps(job):
        yield Panel("overlap", 13, job.run_id, 4.1, partial(_draw_predicted, job=job))


def job_name(job: Result, link: str) -> str:
    world, subject = job.world, job.label or job.log or job.command
    where = f"{counted(world.world_size, 'rank')}, {world.backend} on {world.device}"
    return joined(
        subject, where, job.ranks[0].device_model, link != NATIVE and f"emulated {link} link"
    )


def cap_axis(axes: Axes, caps_bytes: Sequence[int], most_ticks: int) -> list[float]:
    """Returns each cap's place on it."""
    sizes = list(filter(None, caps_bytes))
    zero_at = style.zero_place(sizes) if 0 in caps_bytes else None
    style.byte_axis(axes, sizes, "Bucket size", zero_at, most_ticks=most_ticks)
    return [cap or zero_at or 0 for cap in caps_bytes]


def _draw_predicted(panel: SubFigure, job: Job) -> None:
    overlap_axes, time_axes = panel.subplots(1, 2, width_ratios=(3, 2))
    caps = predicted_caps(job)
    sizes = [largest_cap_bytes(one.cap, sum(one.bucket_bytes)) for one in caps]
    for axes, key, ticks in ((overlap_axes, "overlap", 7), (time_axes, "step_s", 5)):
        at = cap_axis(axes, sizes, ticks)
        points = {one: (x, getattr(one, key)) for x, one in zip(at, caps, strict=True)}
        even = (point for one, point in points.items() if isinstance(one.cap, int))
        axes.plot(*zip(*even, strict=True), ":", color=BLUE, lw=2, label="predicted")
        for point in (point for one, point in points.items() if one.in_use):
            axes.plot(*point, color=ORANGE, label="the job's buckets", **RING)
    overlap_axes.set_ylim(min(overlap_axes.get_ylim()[0], -0.05), 1.05)
    overlap_axes.yaxis.set_major_formatter(PercentFormatter(1.0, decimals=0))
    overlap_axes.set_ylabel("Predicted overlap (transfer\ntime hidden behind compute)")
    style.time_axis(time_axes, [one.step_s for one in caps], "Predicted step time")
    remark = f"{job_name(job, job.link)}. Simulated from its traces, not measured."
    if straggler_of(job):
        remark += " No bucket size removes the wait for its straggler."
    heading(panel, "Overlap vs. bucket size (predicted)", remark)
    panel.legend(*time_axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
