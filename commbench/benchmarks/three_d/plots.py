"""A pipeline's step, one lane a rank: which microbatch it worked on, and when it waited."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.patches import Patch

from commbench.analysis.timeline import StepTimeline, typical_ranks
from commbench.core.results import CaseResult, Span
from commbench.core.units import format_seconds
from commbench.render.plots.curves import Curve, name_curves
from commbench.render.plots.style import heading, time_unit
from commbench.render.wording import cap_name

# For a rank's first stage, and for its next one where stages are interleaved.
_FILLS = {
    "forward": ("#56B4E9", "#B3DDF5"),
    "backward": ("#0072B2", "#004469"),
    "reduce": ("#D55E00",) * 2,
    "optimizer": ("#7F7F7F",) * 2,
}
_KEYS = {"reduce": "gradients reduced and scaled"}
MAX_LANES = 8
# A box narrower than this share of the axis has no room for its number.
_NUMBERED_SHARE = 0.018


def pipelines_of(curve: Curve) -> list[tuple[CaseResult, list[StepTimeline]]]:
    """Each schedule's typical step. Of many ranks, those of the first pipeline."""
    shown = []
    for result in curve.choice.candidates if curve.choice and curve.case.is_pipelined else ():
        if ranks := typical_ranks(result.timelines):
            stride = 1 if len(ranks) <= MAX_LANES else len(ranks) // (result.case.pp or 1)
            shown.append((result, ranks[::stride]))
    return shown


def draw_pipelines(panel: SubFigure, curves: Sequence[Curve]) -> None:
    (curve,) = curves
    shown = pipelines_of(curve)
    rows = {point.case: point.row for point in curve.points}
    end_s = max(rank.end_s for _, ranks in shown for rank in ranks)
    unit, scale = time_unit(end_s)
    axes, lane, ticks = panel.subplots(), 0.0, {}
    for result, ranks in shown:
        row = rows[result.case]
        title = (
            f"{cap_name(result.case)}: median step {format_seconds(row.time_s or 0)}, "
            f"bubble {row.bubble:.2f} (theory {row.bubble_theory:.2f})"
        )
        axes.text(0, lane + 0.3, f" {title}", fontsize=9, va="bottom")
        for rank in ranks:
            lane += 1
            ticks[lane] = f"rank {rank.rank}"
            for span in _with_losses(rank.phases):
                _draw_span(axes, span, lane, result.case.pp or 1, scale, end_s)
        lane += 1
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.tick_params(axis="y", length=0)
    axes.grid(visible=False, axis="y")
    axes.set(xlim=(0, 1.01 * end_s / scale), ylim=(lane - 0.3, -0.5))
    axes.set_xlabel(f"Time from the step's start ({unit})")
    common, (link,) = name_curves(curves)
    remark = "One step each. Numbers are microbatches, and gaps are idle time."
    if any((result.case.interleave or 1) > 1 for result, _ in shown):
        remark += " The other shade is a rank's next stage."
    heading(panel, "Timeline of a pipeline's step", f"{link}, {common}. {remark}")
    keys = [Patch(color=fills[0], label=_KEYS.get(name, name)) for name, fills in _FILLS.items()]
    panel.legend(handles=keys, loc="outside lower center", ncols=len(keys))


def _with_losses(phases: Sequence[Span]) -> list[Span]:
    """The loss is a forward span with no number, right after its microbatch's."""
    joined: list[Span] = []
    for span in phases:
        if span.name == "forward" and joined:
            joined[-1] = replace(joined[-1], end_s=span.end_s)
        else:
            joined.append(span)
    return joined


def _draw_span(axes: Axes, span: Span, lane: float, pp: int, scale: float, end_s: float) -> None:
    name, microbatch, stage = [*span.name.split(), "", "0"][:3]
    if name not in _FILLS:
        return
    length_s, fill = span.end_s - span.start_s, _FILLS[name][int(stage) // pp % 2]
    axes.barh(lane, length_s / scale, 0.85, span.start_s / scale, color=fill, ec="white", lw=0.5)
    if microbatch and length_s > _NUMBERED_SHARE * end_s:
        middle, colour = (
            (span.start_s + length_s / 2) / scale,
            "black" if name == "forward" else "w",
        )
        number = str(int(microbatch) + 1)
        axes.text(middle, lane, number, ha="center", va="center", fontsize=8, color=colour)
