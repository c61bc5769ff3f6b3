"""One step of a job, with a lane per rank."""

from collections.abc import Sequence
from functools import partial

from matplotlib.figure import SubFigure
from matplotlib.patches import Patch

from commbench.analysis.summary import rows_of_kind
from commbench.benchmarks.job_steps.spec import COMPUTE, LOADER, TRANSFER, WAIT
from commbench.benchmarks.job_steps.summary import JobStepsSummary
from commbench.core.results import Run
from commbench.render.plots.figures import Panel
from commbench.render.plots.style import heading, time_unit
from commbench.text.numbers import format_seconds
from commbench.text.wording import counted, joined

MAX_LANES = 16
# Each kind of span's name in the legend, its color, and its top within a lane.
_LOOKS = {
    LOADER: ("data loader", "#E69F00", 0.1),
    COMPUTE: ("compute", "#0072B2", 0.1),
    WAIT: ("waiting for another rank", "#D55E00", 0.5),
    TRANSFER: ("transfer", "#009E73", 0.5),
}
_BAR_HEIGHT = 0.36


def run_panels(runs: Sequence[Run]) -> tuple[list[Panel], list[Run]]:
    panels = []
    for run in runs:
        if rows := rows_of_kind(run, JobStepsSummary):
            rows = _lanes([row for row in rows if row.result.timelines])
            draw = partial(_draw, rows=rows)
            panels.append(Panel("job-timeline", 5, run.run_id, 2 + 0.45 * len(rows), draw))
    return panels, list(runs)


def _lanes(rows: Sequence[JobStepsSummary]) -> list[JobStepsSummary]:
    """Of many ranks, some stragglers, and others from all over the job."""
    late = [row for row in rows if row.late_s][: MAX_LANES // 4]
    stride = -(-len(rows) // MAX_LANES) or 1
    return sorted({*late, *rows[::stride]}, key=lambda row: row.rank)


def _draw(panel: SubFigure, rows: Sequence[JobStepsSummary]) -> None:
    axes, first = panel.subplots(), rows[0]
    spans = [span for row in rows for span in row.result.timelines[0]]
    end_s = max((span.end_s for span in spans), default=first.time_s)
    unit, scale = time_unit(end_s)
    for lane, row in enumerate(rows):
        for name, (_, color, top) in _LOOKS.items():
            own = (span for span in row.result.timelines[0] if span.name == name)
            bars = [(span.start_s / scale, (span.end_s - span.start_s) / scale) for span in own]
            axes.broken_barh(bars, (lane + top, _BAR_HEIGHT), color=color, linewidth=0)
    axes.set_yticks([lane + 0.48 for lane in range(len(rows))], list(map(_label, rows)))
    axes.tick_params(axis="y", length=0)
    axes.grid(visible=False, axis="y")
    axes.set(xlim=(0, 1.01 * end_s / scale), ylim=(len(rows), 0))
    axes.set_xlabel(f"Time since the start of the step ({unit})")
    heading(panel, "Timeline of a step on each rank", f"{job_name(first.run)}. {_remark(rows)}")
    names = {name: name if first.wait_s is None else _LOOKS[name][0] for name in _LOOKS}
    drawn = {span.name for span in spans}
    keys = [Patch(color=_LOOKS[name][1], label=names[name]) for name in _LOOKS if name in drawn]
    panel.legend(handles=keys, loc="outside lower center", ncols=max(len(keys), 1))


def job_name(run: Run) -> str:
    world, case = run.world, run.results[0].case
    where = f"{counted(world.world_size, 'rank')}, {world.backend} on {world.device}"
    subject = run.label or run.log or run.command
    return joined(subject, where, run.ranks[0].device_model, case.emulated and case.link_name)


def _label(row: JobStepsSummary) -> str:
    return f"rank {row.rank}" + (f"\n{format_seconds(row.late_s)} late" if row.late_s else "")


def _remark(rows: Sequence[JobStepsSummary]) -> str:
    steps = rows[0].steps
    which = f"The median of {steps} steps" if steps > 1 else "Its only traced step"
    aligned = (
        ", with clocks aligned by the ends of collectives" if rows[0].wait_s is not None else ""
    )
    return f"{which}{aligned}. Blank is idle."
