"""One step from start to end: its phases, each bucket's transfer, and the exposed tail."""

import textwrap
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import SubFigure

from commbench.analysis.choice import median_s
from commbench.analysis.overlap import StepTimeline, stretched, typical_step
from commbench.analysis.summary import Summary
from commbench.core.results import CaseResult
from commbench.render.plots.curves import Curve
from commbench.render.plots.style import finish_timeline, time_unit
from commbench.text.numbers import format_seconds
from commbench.text.wording import counted

_TAIL, _TRANSFER = "exposed tail", "all-reduce of one bucket"
_PHASES = ("forward", "backward", "optimizer")
_FILLS = {
    "forward": "#56B4E9",
    "backward": "#0072B2",
    _TAIL: "#D55E00",
    "optimizer": "#7F7F7F",
    _TRANSFER: "#009E73",
}
# Fractions of the height of one setting's row.
_PHASES_TOP, _PHASES_HEIGHT, _TRANSFERS_HEIGHT = 0.06, 0.2, 0.6


def timelines_of(curve: Curve) -> list[tuple[CaseResult, StepTimeline]]:
    """What is worth comparing: the default, the best, and a single bucket."""
    if curve.choice is None:
        return []
    candidates = curve.choice.candidates
    single = [one for one in candidates if len(one.facts.transfer_bytes) == 1]
    wanted = [curve.choice.baseline, curve.choice.best, *single[:1], *candidates]
    # One for each layout, since caps that give the same buckets give the same picture.
    distinct: dict[object, CaseResult] = {}
    for result in filter(None, wanted):
        distinct.setdefault(result.facts.transfer_bytes, result)
    rows = {point.row.result: point.row for point in curve.points}
    steps = ((result, typical_step(result.timelines)) for result in distinct.values())
    return [(result, _as_median(step, rows[result])) for result, step in steps if step][:3]


def _as_median(step: StepTimeline, row: Summary) -> StepTimeline:
    phases_s = {name: getattr(row, f"{name}_s") for name in _PHASES}
    return stretched(step, {name: s for name, s in phases_s.items() if s}, row.time_s)


def draw_timeline(panel: SubFigure, curve: Curve) -> None:
    shown = timelines_of(curve)
    end_s = max(step.end_s for _, step in shown)
    axes, (_, scale) = panel.subplots(), time_unit(end_s)
    for row, (_, step) in enumerate(shown):
        _draw_step(axes, row, step, scale)
    axes.set_yticks([row + 0.45 for row in range(len(shown))])
    axes.set_yticklabels([_label(curve, result, step) for result, step in shown])
    axes.set_ylim(len(shown), 0)
    remark = "One traced step each, on its slowest rank, scaled to the median times of its phases."
    finish_timeline(panel, curve, end_s, "Timeline of a step", remark, _FILLS)


def _draw_step(axes: Axes, row: int, step: StepTimeline, scale: float) -> None:
    def draw(name: str, boxes: Sequence[tuple[float, float, float, float]]) -> None:
        corners = [
            [(a / scale, top), (b / scale, top), (b / scale, top + high), (a / scale, top + high)]
            for a, b, top, high in boxes
        ]
        axes.add_collection(PolyCollection(corners, color=_FILLS[name], linewidth=0.3))

    top = row + _PHASES_TOP
    for name in _PHASES:
        spans = [span for span in step.phases if span.name == name]
        draw(name, [(span.start_s, span.end_s, top, _PHASES_HEIGHT) for span in spans])
    draw(_TAIL, [(*step.tail_s, top, _PHASES_HEIGHT)])
    top += _PHASES_HEIGHT + 0.04
    pitch = min(_TRANSFERS_HEIGHT / len(step.transfers), _PHASES_HEIGHT / 2)
    stairs = enumerate(step.transfers)
    draw(_TRANSFER, [(one.start_s, one.end_s, top + n * pitch, 0.75 * pitch) for n, one in stairs])


def _label(curve: Curve, result: CaseResult, step: StepTimeline) -> str:
    proven = curve.choice and curve.choice.beats_baseline and result is curve.choice.best
    name = result.case.variant_name + (" (best)" if proven else "")
    start_s, end_s = step.tail_s
    return (
        f"{textwrap.fill(name.replace('/', ', '), 26, max_lines=2, placeholder=' ...')}\n"
        f"{counted(len(step.transfers), 'bucket')}, tail {format_seconds(end_s - start_s)}\n"
        f"median step {format_seconds(median_s(result))}"
    )
