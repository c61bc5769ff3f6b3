"""Draws what would shorten a job's step."""

from collections.abc import Iterator
from functools import partial

from matplotlib.figure import SubFigure

from commbench.diagnosis.causes import causes_of
from commbench.jobs.conclusions import TypicalStep
from commbench.jobs.plots import BLUE, job_name
from commbench.jobs.record import Job
from commbench.render.plots.figures import Panel
from commbench.render.plots.style import heading, time_unit
from commbench.text.numbers import format_seconds


def cause_panels(job: Job) -> Iterator[Panel]:
    if count := sum(bool(one.size_s) for one in causes_of(job)):
        yield Panel("job-causes", 4, job.run_id, 1.9 + 0.45 * count, partial(_draw, job))


def _draw(job: Job, panel: SubFigure) -> None:
    axes, causes = panel.subplots(), [one for one in causes_of(job) if one.size_s]
    step_s = TypicalStep(job).time_s
    unit, scale = time_unit(step_s)
    colors = [BLUE if one.saving_s else "#A6C8DE" for one in causes]
    bars = axes.barh(range(len(causes)), [one.size_s / scale for one in causes], 0.6, color=colors)
    labels = [
        f" {'' if one.saving_s else 'at most '}{format_seconds(one.size_s)}" for one in causes
    ]
    axes.bar_label(bars, labels)
    axes.set_yticks(range(len(causes)), [one.kind.title for one in causes])
    axes.set(xlim=(0, max(step_s, 1.2 * causes[0].size_s) / scale), ylim=(len(causes) - 0.5, -0.5))
    axes.set_xlabel(f"Predicted saving ({unit}) in a step of {format_seconds(step_s)}")
    axes.grid(visible=False, axis="y")
    remark = f"{job_name(job, job.link)}. Simulated from its traces; the savings overlap."
    heading(panel, "What would shorten the step (predicted)", remark)
