"""A job's overlap and step time vs. bucket size: predicted, or timed inside the job."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.ticker import PercentFormatter

from commbench.analysis.summary import rows_of_kind
from commbench.benchmarks.job_buckets.summary import JobCapSummary
from commbench.benchmarks.job_steps.plots import job_name
from commbench.benchmarks.job_steps.summary import straggler_of
from commbench.core.results import Run
from commbench.render.plots import style
from commbench.render.plots.figures import Panel

_BLUE, _ORANGE = style.COLORS[:2]
_RING: dict[str, Any] = {
    "marker": "o",
    "markersize": 14,
    "markerfacecolor": "none",
    "linestyle": "",
}


def run_panels(runs: Sequence[Run]) -> tuple[list[Panel], list[Run]]:
    panels = []
    for run in runs:
        rows = rows_of_kind(run, JobCapSummary)
        rows.sort(key=lambda row: row.case.nominal_chunk_bytes)
        if any(row.time_s for row in rows):
            panels.append(Panel("tune", 61, run.run_id, 4.1, partial(_draw_timed, rows=rows)))
        elif rows:
            panels.append(
                Panel("overlap", 13, run.run_id, 4.1, partial(_draw_predicted, rows=rows))
            )
    return panels, list(runs)


def _places(
    axes: Axes, rows: Sequence[JobCapSummary], most_ticks: int
) -> dict[JobCapSummary, float]:
    caps = {row: row.case.nominal_chunk_bytes for row in rows}
    sizes = list(filter(None, caps.values()))
    zero_at = style.zero_place(sizes) if 0 in caps.values() else None
    style.byte_axis(axes, sizes, "Bucket size", zero_at, most_ticks=most_ticks)
    return {row: cap or zero_at or 0 for row, cap in caps.items()}


def _draw_predicted(panel: SubFigure, rows: Sequence[JobCapSummary]) -> None:
    overlap_axes, time_axes = panel.subplots(1, 2, width_ratios=(3, 2))
    for axes, key, ticks in ((overlap_axes, "predicted_overlap", 7), (time_axes, "predicted_s", 5)):
        at, even = _places(axes, rows, ticks), [row for row in rows if row.case.chunking == "fixed"]
        values = [getattr(row, key) for row in even]
        axes.plot([at[row] for row in even], values, ":", color=_BLUE, lw=2, label="predicted")
        for row in (row for row in rows if row.case.in_use):
            axes.plot(at[row], getattr(row, key), color=_ORANGE, label="the job's buckets", **_RING)
    overlap_axes.set_ylim(min(overlap_axes.get_ylim()[0], -0.05), 1.05)
    overlap_axes.yaxis.set_major_formatter(PercentFormatter(1.0, decimals=0))
    overlap_axes.set_ylabel("Predicted overlap (transfer\ntime hidden behind compute)")
    style.time_axis(time_axes, [row.predicted_s for row in rows], "Predicted step time")
    run = rows[0].run
    remark = "Simulated from its traces, not measured."
    if straggler_of(run):
        remark += " No bucket size removes the wait for its straggler."
    style.heading(panel, "Overlap vs. bucket size (predicted)", f"{job_name(run)}. {remark}")
    panel.legend(*time_axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)


def _draw_timed(panel: SubFigure, rows: Sequence[JobCapSummary]) -> None:
    axes = panel.subplots()
    at = _places(axes, rows, style.MAX_BYTE_TICKS)
    axes.plot(list(at.values()), [row.time_s for row in rows], "o", color=_BLUE, label="measured")
    for row in rows:
        if row.time_lo_s:
            axes.vlines(at[row], row.time_lo_s, row.time_hi_s, color=_BLUE, alpha=0.3, linewidth=5)
        if row.case.in_use:
            axes.plot(at[row], row.time_s, color=_ORANGE, label="the script's setting", **_RING)
        if row.recommended:
            star: dict[str, Any] = _RING | {"marker": "*", "markersize": 19}
            axes.plot(at[row], row.time_s, color=_BLUE, label="recommended", **star)
    style.time_axis(axes, [row.time_s for row in rows], "Step time")
    settings = f"{job_name(rows[0].run)}. Medians with 95% intervals."
    style.heading(panel, "Step time vs. bucket size, inside the job", settings)
    panel.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
