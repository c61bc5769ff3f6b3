"""A job's figures: one step with a lane per rank, and the predicted overlap vs. bucket size."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from commbench.core.results import Result
from commbench.core.units import NATIVE
from commbench.jobs.buckets import predicted_caps
from commbench.jobs.rank_rows import RankRow, rank_rows
from commbench.jobs.record import COMPUTE, LOADER, Job
from commbench.jobs.step_times import TRANSFER, WAIT, timelines
from commbench.jobs.straggler import straggler_of
from commbench.render.plots import style
from commbench.render.plots.figures import Panel
from commbench.render.plots.style import heading, time_unit
from commbench.text.numbers import format_seconds
from commbench.text.wording import counted, joined
from commbench.tuning.caps import largest_cap_bytes

BLUE, ORANGE = style.COLORS[:2]
RING: dict[str, Any] = {"marker": "o", "markersize": 14, "markerfacecolor": "none", "linestyle": ""}
MAX_LANES = 16
# Each kind of span's name in the legend, its color, and its top within a lane.
_LOOKS = {
    LOADER: ("data loader", "#E69F00", 0.1),
    COMPUTE: ("compute", "#0072B2", 0.1),
    WAIT: ("waiting for another rank", "#D55E00", 0.5),
    TRANSFER: ("transfer", "#009E73", 0.5),
}
_BAR_HEIGHT = 0.36


def job_panels(job: Job) -> Iterator[Panel]:
    rows = _lanes(rank_rows(job))
    yield Panel("job-timeline", 5, job.run_id, 2 + 0.45 * len(rows), partial(_draw, rows=rows))
    if predicted_caps(job):
        yield Panel("overlap", 13, job.run_id, 4.1, partial(_draw_predicted, job=job))


def _lanes(rows: Sequence[RankRow]) -> list[RankRow]:
    """Of many ranks, some stragglers, and others from all over the job."""
    late = [row for row in rows if row.late_s][: MAX_LANES // 4]
    stride = -(-len(rows) // MAX_LANES) or 1
    return sorted({*late, *rows[::stride]}, key=lambda row: row.rank)


def _draw(panel: SubFigure, rows: Sequence[RankRow]) -> None:
    axes, first = panel.subplots(), rows[0]
    by_rank = dict(zip(rank_rows(first.run), timelines(first.run), strict=True))
    spans = [span for row in rows for span in by_rank[row]]
    end_s = max((span.end_s for span in spans), default=first.time_s)
    unit, scale = time_unit(end_s)
    for lane, row in enumerate(rows):
        for name, (_, color, top) in _LOOKS.items():
            own = (span for span in by_rank[row] if span.name == name)
            bars = [(span.start_s / scale, (span.end_s - span.start_s) / scale) for span in own]
            axes.broken_barh(bars, (lane + top, _BAR_HEIGHT), color=color, linewidth=0)
    axes.set_yticks([lane + 0.48 for lane in range(len(rows))], list(map(_label, rows)))
    axes.tick_params(axis="y", length=0)
    axes.grid(visible=False, axis="y")
    axes.set(xlim=(0, 1.01 * end_s / scale), ylim=(len(rows), 0))
    axes.set_xlabel(f"Time since the start of the step ({unit})")
    name = job_name(first.run, first.run.link)
    heading(panel, "Timeline of a step on each rank", f"{name}. {_remark(rows)}")
    names = {name: name if first.wait_s is None else _LOOKS[name][0] for name in _LOOKS}
    drawn = {span.name for span in spans}
    keys = [Patch(color=_LOOKS[name][1], label=names[name]) for name in _LOOKS if name in drawn]
    panel.legend(handles=keys, loc="outside lower center", ncols=max(len(keys), 1))


def job_name(job: Result, link: str) -> str:
    world, subject = job.world, job.label or job.log or job.command
    where = f"{counted(world.world_size, 'rank')}, {world.backend} on {world.device}"
    return joined(
        subject, where, job.ranks[0].device_model, link != NATIVE and f"emulated {link} link"
    )


def _label(row: RankRow) -> str:
    return f"rank {row.rank}" + (f"\n{format_seconds(row.late_s)} late" if row.late_s else "")


def _remark(rows: Sequence[RankRow]) -> str:
    steps = rows[0].steps
    which = f"The median of {steps} steps" if steps > 1 else "Its only traced step"
    aligned = (
        ", with clocks aligned by the ends of collectives" if rows[0].wait_s is not None else ""
    )
    return f"{which}{aligned}. Blank is idle."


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
