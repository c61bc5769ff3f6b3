"""A job's step time for each setting, as timed inside the job."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import SubFigure

from commbench.analysis.summary import rows_of_kind
from commbench.core.results import Run
from commbench.jobs.plots import BLUE, ORANGE, RING, cap_axis, job_name
from commbench.jobs.tune.summary import JobCapSummary
from commbench.render.plots import style
from commbench.render.plots.figures import Panel


def run_panels(runs: Sequence[Run]) -> tuple[list[Panel], list[Run]]:
    """Also returns the other runs."""
    own = {run: rows for run in runs if (rows := rows_of_kind(run, JobCapSummary))}
    panels = [Panel("tune", 61, run.run_id, 4.1, partial(_draw, rows=own[run])) for run in own]
    return panels, [run for run in runs if run not in own]


def _setting_axis(axes: Axes, rows: Sequence[JobCapSummary]) -> Sequence[float]:
    if rows[0].case.size_bytes:
        return cap_axis(axes, [row.case.nominal_chunk_bytes for row in rows], style.MAX_BYTE_TICKS)
    axes.set_xticks(range(len(rows)), [row.case.variant.replace(" and ", "\nand ") for row in rows])
    axes.set_xlim(-0.5, len(rows) - 0.5)
    return range(len(rows))


def _draw(panel: SubFigure, rows: Sequence[JobCapSummary]) -> None:
    axes = panel.subplots()
    at = dict(zip(rows, _setting_axis(axes, rows), strict=True))
    axes.plot(list(at.values()), [row.time_s for row in rows], "o", color=BLUE, label="measured")
    for row in rows:
        if row.time_lo_s:
            axes.vlines(at[row], row.time_lo_s, row.time_hi_s, color=BLUE, alpha=0.3, linewidth=5)
        if row.case.in_use:
            axes.plot(at[row], row.time_s, color=ORANGE, label="the script's setting", **RING)
        if row.recommended:
            star: dict[str, Any] = RING | {"marker": "*", "markersize": 19}
            axes.plot(at[row], row.time_s, color=BLUE, label="recommended", **star)
    style.time_axis(axes, [row.time_s for row in rows], "Step time")
    settings = f"{job_name(rows[0].run, rows[0].case.link)}. Medians with 95% intervals."
    style.heading(panel, f"Step time vs. {rows[0].case.axis_label}, inside the job", settings)
    panel.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
