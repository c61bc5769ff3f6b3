"""Draws one step of a job, with a lane for each rank."""

from collections.abc import Sequence
from functools import partial

from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import SubFigure
from matplotlib.patches import Patch

from commbench.core.grouping import group_by
from commbench.jobs.rank_rows import RankRow, rank_rows
from commbench.jobs.record import COMPUTE, LOADER, PHASES, QUEUED, Job
from commbench.jobs.step_times import step_numbers
from commbench.jobs.timeline import (
    BUBBLE,
    MEDIAN,
    SLOWEST,
    TRANSFER,
    WAIT,
    Bar,
    step_index,
    timelines,
)
from commbench.render.plots.figures import Panel
from commbench.render.plots.style import heading, time_unit
from commbench.text.numbers import format_seconds

MAX_LANES = 16
# Heights within a lane of height 1: the phases on top, then the work, and then the calls.
_PHASE_ROW, _WORK_ROW, _CALL_TOP, _CALL_HEIGHT = (0.04, 0.16), (0.22, 0.24), 0.48, 0.42
# Each kind's name in the legend, and its color.
_LOOKS = {
    QUEUED: ("launched, not run", "#000000"),
    LOADER: ("data loader", "#E69F00"),
    COMPUTE: ("compute", "#0072B2"),
    BUBBLE: ("pipeline bubble", "#F2D9B1"),
    WAIT: ("waiting for another rank", "#D55E00"),
}
_ROLE_COLORS = {
    "DP": "#009E73",
    "FSDP": "#56B4E9",
    "TP": "#CC79A7",
    "PP": "#7F3C8D",
    "EP": "#B8A000",
    "CP": "#8C564B",
    "Gloo on host": "#999999",
}
_OTHER_COLOR = "#4D6B5F"
_SHORT_NAMES = {"allreduce": "AR", "allgather": "AG", "reduce-scatter": "RS", "alltoall": "A2A"}
# The fraction of the plot's width that one letter of a label takes.
_LETTER_SHARE = 0.0075


def timeline_panel(job: Job, which: str, name: str) -> Panel:
    rows, step = _lanes(rank_rows(job)), step_index(job, which)
    remark = f"{name}. {_remark(rows[0], which, step)}"
    height = 2.2 + min(0.95, 9 / len(rows)) * len(rows)
    return Panel("job-timeline", 5, job.run_id, height, partial(_draw, rows, step, remark))


def _lanes(rows: Sequence[RankRow]) -> list[RankRow]:
    """Of many ranks, some stragglers, and others from all over the job."""
    late = [row for row in rows if row.late_s][: MAX_LANES // 4]
    stride = -(-len(rows) // MAX_LANES) or 1
    return sorted({*late, *rows[::stride]}, key=lambda row: row.rank)


def _draw(rows: Sequence[RankRow], step: int, remark: str, panel: SubFigure) -> None:
    axes, lanes = panel.subplots(), timelines(rows[0].run, step, [row.rank for row in rows])
    end_s = max((bar.end_s for bars in lanes for bar in bars), default=rows[0].time_s)
    unit, scale = time_unit(end_s)
    canvas = _Canvas(axes, scale, end_s, is_split=rows[0].wait_s is not None)
    roles = list(dict.fromkeys(bar.role for bars in lanes for bar in bars if bar.kind == TRANSFER))
    for lane, bars in enumerate(lanes):
        canvas.draw_lane(lane, bars, roles)
    axes.set_yticks([lane + 0.48 for lane in range(len(rows))], list(map(_label, rows)))
    axes.tick_params(axis="y", length=0)
    axes.grid(visible=False, axis="y")
    axes.set(xlim=(0, 1.01 * end_s / scale), ylim=(len(rows), 0))
    axes.set_xlabel(f"Time since the start of the step ({unit})")
    heading(panel, "Timeline of a step on each rank", remark + canvas.abbreviations())
    keys = [Patch(color=color, label=name) for name, color in canvas.legend.items()]
    panel.legend(handles=keys, loc="outside lower center", ncols=min(max(len(keys), 1), 4))


class _Canvas:
    def __init__(self, axes: Axes, scale: float, end_s: float, is_split: bool) -> None:
        self._axes, self._scale, self._letter_s = axes, scale, _LETTER_SHARE * end_s
        self._transfer = "transfer" if is_split else TRANSFER
        self._abbreviated: set[str] = set()
        self.legend: dict[str, str] = {}

    def draw_lane(self, lane: int, bars: Sequence[Bar], roles: Sequence[str]) -> None:
        """Each role has a row of its own, since calls in different groups overlap."""
        by_kind = group_by(bars, lambda bar: bar.kind)
        for shade, phase in zip((0.08, 0.2, 0.34), PHASES, strict=True):
            own, row = by_kind.get(phase, []), (lane + _PHASE_ROW[0], _PHASE_ROW[1])
            self._fill(own, row, to_rgba("black", shade))
            for bar in own:
                self._name(bar, row, "black", phase, phase[:3])
        for kind in (one for one in (QUEUED, LOADER, COMPUTE) if one in by_kind):
            name, self.legend[name] = _LOOKS[kind]
            self._fill(by_kind[kind], (lane + _WORK_ROW[0], _WORK_ROW[1]), self.legend[name])
        height = _CALL_HEIGHT / max(len(roles), 1)
        for kind in BUBBLE, WAIT, TRANSFER:
            for role, own in group_by(by_kind.get(kind, []), lambda bar: bar.role).items():
                place = roles.index(role) if role in roles else 0
                self._draw_calls(own, (lane + _CALL_TOP + place * height, 0.92 * height))

    def _draw_calls(self, bars: Sequence[Bar], row: tuple[float, float]) -> None:
        kind, role = bars[0].kind, bars[0].role
        of_role = f"{role} {self._transfer}".strip(), _ROLE_COLORS.get(role, _OTHER_COLOR)
        name, self.legend[name] = _LOOKS.get(kind, of_role)
        self._fill(bars, row, self.legend[name])
        for bar in (one for one in bars if one.kind == TRANSFER and one.operation):
            short = _SHORT_NAMES.get(bar.operation, bar.operation)
            names = f"{role} {bar.operation}", f"{role} {short}", short
            if self._name(bar, row, "white", *names) not in (None, names[0]):
                self._abbreviated.add(bar.operation)

    def _fill(self, bars: Sequence[Bar], row: tuple[float, float], color: object) -> None:
        spans = [
            (bar.start_s / self._scale, (bar.end_s - bar.start_s) / self._scale) for bar in bars
        ]
        self._axes.broken_barh(spans, row, color=color, linewidth=0)

    def _name(self, bar: Bar, row: tuple[float, float], color: str, *names: str) -> str | None:
        """Writes the first name that fits into the bar."""
        fitting = (
            one for one in names if (len(one) + 0.5) * self._letter_s < bar.end_s - bar.start_s
        )
        if name := next(fitting, None):
            place = (bar.start_s + bar.end_s) / 2 / self._scale, row[0] + row[1] / 2
            self._axes.text(*place, name, color=color, ha="center", va="center", fontsize=7)
        return name

    def abbreviations(self) -> str:
        used = [
            f"{short} = {name}" for name, short in _SHORT_NAMES.items() if name in self._abbreviated
        ]
        return f" {', '.join(used)}." if used else ""


def _label(row: RankRow) -> str:
    return f"rank {row.rank}" + (f"\n{format_seconds(row.late_s)} late" if row.late_s else "")


def _remark(row: RankRow, which: str, step: int) -> str:
    job = row.run
    subject = " ".join(filter(None, [job.step_kind, "steps"]))
    text = f"Step {step_numbers(job)[step]}"
    if job.totals:
        text = f"The median of {job.steps} steps"
    elif which in (MEDIAN, SLOWEST):
        text += f", the {which} of {job.steps} {subject}" if job.steps > 1 else ", the only one"
    return f"{text}{'' if row.wait_s is None else ', with aligned clocks'}. Blank is idle."
