"""A pipeline's step, one lane per rank: which microbatch it worked on, and when it waited."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from matplotlib.axes import Axes
from matplotlib.figure import SubFigure

from commbench.analysis.overlap import StepTimeline, stretched, typical_ranks
from commbench.benchmarks.three_d.spec import ThreeDCase
from commbench.benchmarks.three_d.summary import ThreeDSummary
from commbench.core.results import Span
from commbench.render.plots.curves import Curve
from commbench.render.plots.figures import Note, Panel
from commbench.render.plots.style import finish_timeline, time_unit
from commbench.text.numbers import format_seconds

# For a rank's first stage, and for its next one where stages are interleaved.
_FILLS = {
    "forward": ("#56B4E9", "#B3DDF5"),
    "backward": ("#0072B2", "#004469"),
    "reduce": ("#D55E00",) * 2,
    "optimizer": ("#7F7F7F",) * 2,
}
_KEYS = {"reduce": "gradients reduced and scaled"}
MAX_LANES = 8
# A box narrower than this fraction of the axis has no room for its number.
_NUMBERED_SHARE = 0.018


def panels(curves: Sequence[Curve], note: Note) -> Iterator[Panel]:
    for index, curve in enumerate(curves):
        if isinstance(curve.case, ThreeDCase) and (shown := list(_pipelines(curve))):
            lanes = sum(len(ranks) + 1 for _, ranks in shown)
            draw = partial(_draw, curve=curve, shown=shown)
            yield Panel("timeline", 81, ("pipeline", index), 1.8 + 0.3 * lanes, draw)


def _pipelines(curve: Curve) -> Iterator[tuple[ThreeDSummary, list[StepTimeline]]]:
    """Each schedule's typical step. With many ranks, only those of the first pipeline."""
    for row in (one.row for one in curve.points if isinstance(one.row, ThreeDSummary)):
        if row.bubble is not None and (ranks := typical_ranks(row.result.timelines)):
            factor = row.time_s / max(rank.end_s for rank in ranks)
            ranks = [stretched(rank, {}, factor * rank.end_s) for rank in ranks]
            yield row, ranks[:: 1 if len(ranks) <= MAX_LANES else len(ranks) // row.case.pp]


def _draw(
    panel: SubFigure, curve: Curve, shown: list[tuple[ThreeDSummary, list[StepTimeline]]]
) -> None:
    end_s = max(rank.end_s for _, ranks in shown for rank in ranks)
    _, scale = time_unit(end_s)
    axes, lane, ticks = panel.subplots(), 0.0, {}
    for row, ranks in shown:
        title = (
            f"{row.case.variant_name}: median step {format_seconds(row.time_s)}, "
            f"bubble {row.bubble:.2f} (theory {row.bubble_theory:.2f})"
        )
        axes.text(0, lane + 0.3, f" {title}", fontsize=9, va="bottom")
        for rank in ranks:
            lane += 1
            ticks[lane] = f"rank {rank.rank}"
            for span in _with_losses(rank.phases):
                _draw_span(axes, span, lane, row.case.pp, scale, end_s)
        lane += 1
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.set_ylim(lane - 0.3, -0.5)
    remark = (
        "One step each, scaled to the median. Numbers are microbatches, and gaps are idle time."
    )
    if any((row.case.interleave or 1) > 1 for row, _ in shown):
        remark += " The other shade is a rank's next stage."
    colors = {_KEYS.get(name, name): fills[0] for name, fills in _FILLS.items()}
    finish_timeline(panel, curve, end_s, "Timeline of a pipelined step", remark, colors)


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
        middle, number = (span.start_s + length_s / 2) / scale, str(int(microbatch) + 1)
        color = "black" if name == "forward" else "white"
        axes.text(middle, lane, number, ha="center", va="center", fontsize=8, color=color)
