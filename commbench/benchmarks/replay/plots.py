"""Each collective's time in the job, beside its time alone."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.figure import SubFigure

from commbench.analysis.summary import rows_of_kind
from commbench.benchmarks.replay.spec import ReplayCase
from commbench.benchmarks.replay.summary import ReplaySummary
from commbench.core.grouping import group_by
from commbench.core.results import Run
from commbench.render.plots.figures import Panel
from commbench.render.plots.style import heading, time_unit
from commbench.text.wording import counted, joined


def run_panels(runs: Sequence[Run]) -> tuple[list[Panel], list[Run]]:
    """Also returns the other runs."""
    own = [run for run in runs if any(isinstance(one.case, ReplayCase) for one in run.results)]
    timed = (row for run in own for row in rows_of_kind(run, ReplaySummary) if row.time_s)
    panels = [
        Panel("replay", 15, page, 2 + 0.4 * len(rows), partial(_draw, rows=rows))
        for page, rows in group_by(timed, lambda row: (row.run_id, row.case.link)).items()
    ]
    return panels, [run for run in runs if run not in own]


def _draw(panel: SubFigure, rows: Sequence[ReplaySummary]) -> None:
    axes, first, at = panel.subplots(), rows[0], np.arange(len(rows))
    unit, scale = time_unit(max(max(row.time_s, row.job_time_s) for row in rows))
    waits = np.array([row.job_wait_s or 0 for row in rows]) / scale
    rests = (
        np.array([row.job_transfer_s or row.job_time_s - (row.job_wait_s or 0) for row in rows])
        / scale
    )
    axes.barh(at - 0.2, rests, 0.36, color="#009E73", label="in the job")
    if waits.any():
        axes.barh(at - 0.2, waits, 0.36, rests, color="#D55E00", label="waiting for another rank")
    axes.barh(at + 0.2, [row.time_s / scale for row in rows], 0.36, color="#0072B2", label="alone")
    axes.set_yticks(at, [row.case.variant_name for row in rows])
    axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel=f"Time per call ({unit})")
    axes.grid(visible=False, axis="y")
    here = joined(
        first.label,
        counted(first.world.world_size, "rank"),
        first.world.backend,
        first.case.link_name,
    )
    caveat = f" The job had {joined(*first.differences)}." if first.differences else ""
    heading(panel, "A job's collectives, in the job and alone", f"{here}.{caveat}")
    panel.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
