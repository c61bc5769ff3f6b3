"""Decides which figures a set of runs gives, and writes them."""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure, SubFigure

from commbench.benchmarks.collectives.plots import draw_sizes
from commbench.benchmarks.ddp.timeline_plot import draw_timeline, timelines_of
from commbench.benchmarks.pairs.analysis import pair_sets
from commbench.benchmarks.pairs.plots import matrix_figure
from commbench.benchmarks.strategies.plots import draw_strategies, strategy_panels
from commbench.benchmarks.three_d.plots import draw_pipelines, pipelines_of
from commbench.benchmarks.tune.plots import draw_tuning
from commbench.core.plan import DDP_STEP, FSDP_STEP, PS_STEP, TUNE
from commbench.core.results import Run
from commbench.render.plots.across import batch_curves, scaling_curves
from commbench.render.plots.chunks import draw_chunk_time, draw_overlap
from commbench.render.plots.curves import Curve, chunk_curves, latest_of_identical, size_curves
from commbench.render.plots.scaling import draw_batches, draw_scaling
from commbench.render.plots.style import COLOURS, FIGURE_WIDTH_INCHES, RC
from commbench.render.wording import run_troubles

Draw = Callable[[SubFigure, Sequence[Curve]], None]
Note = Callable[[str], None]
# Builds named figures. It is called once the shared look is in force.
Figures = Callable[[], Iterable[tuple[str, Figure]]]
TIMELINES_A_PAGE = 2
# Runs on so many pairs of hosts are drawn as a matrix.
MIN_PAIRS = 3


def write_figures(figures: Figures, folder: Path, image: str, note: Note) -> list[Path]:
    paths = []
    for name, picture in pictures(figures, image, note):
        paths.append(folder / f"{name}.{image}")
        paths[-1].write_bytes(picture)
    return paths


def pictures(figures: Figures, image: str, note: Note) -> list[tuple[str, bytes]]:
    """Each figure's name, and its file's content."""
    drawn = []
    with matplotlib.rc_context(RC), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for name, figure in figures():
            figure.savefig(file := io.BytesIO(), format=image)
            drawn.append((name, file.getvalue()))
    if image != "svg" and any("missing from" in str(warning.message) for warning in caught):
        note("The font lacks some characters of a label; --image svg keeps them as text.")
    return drawn


def build_figures(runs: Sequence[Run], note: Note) -> Iterator[tuple[str, Figure]]:
    for run in runs:
        for trouble in run_troubles(run):
            note(f"{trouble} Only its good cases are drawn.")
    matrices = [one for one in pair_sets(runs) if one.first.between or len(one.pairs) >= MIN_PAIRS]
    for page, found in enumerate(matrices):
        yield _numbered("pairs", page), matrix_figure(found)
    # A curve for each of them would fill dozens of pages.
    in_matrices = {pair.run for found in matrices for pair in found.pairs}
    rest = [run for run in runs if run not in in_matrices and not run.has_pairs]
    if rest:
        yield from _curve_figures(chunk_curves(latest_of_identical(rest, note)), note)


def _curve_figures(curves: Sequence[Curve], note: Note) -> Iterator[tuple[str, Figure]]:
    steps = [curve for curve in curves if curve.case.benchmark == DDP_STEP]
    tunings = [curve for curve in curves if curve.case.benchmark == TUNE]
    overlapped = [curve for curve in curves if curve.case.compute]
    alone = [curve for curve in curves if not (curve.case.is_step or curve.case.compute)]
    alone = [curve for curve in alone if curve.case.size_bytes]
    swept_strategies = [
        _swept([curve for curve in curves if curve.case.benchmark == name])
        for name in (FSDP_STEP, PS_STEP)
    ]
    if not any(curve.case.measures_exposure or curve.run.is_imported for curve in curves):
        note("No overlap data yet. For the overlap curves, run: commbench ddp-step --model 60m")
    batches = batch_curves(curves)
    # A run with a single cap has no curve over caps, and shows in the figure over batch sizes.
    on_a_line = {id(point) for curve in batches for point in curve.points}
    over_caps = [one for one in steps if len(one.points) > 1 or id(one.points[0]) not in on_a_line]
    overlapped = _without_lone_points(overlapped, note)
    yield from _pages("overlap", draw_overlap, over_caps, overlapped, *swept_strategies)
    yield from _pages("message-size", draw_sizes, size_curves(alone))
    yield from _pages("chunk-size", draw_chunk_time, _swept(alone))
    scaling = scaling_curves(curves)
    kinds = ([one for one in scaling if one.case.is_step == step] for step in (False, True))
    yield from _pages("scaling", draw_scaling, *kinds)
    yield from _pages("batch", draw_batches, batches)
    yield from _pages("tune", draw_tuning, tunings)
    for page, bars in enumerate(strategy_panels(curves)):
        yield _numbered("strategies", page), _figure(draw_strategies, [bars], 2.0, 0.42)
    timed = [[curve] for curve in (*steps, *tunings) if timelines_of(curve)]
    timelines = [
        timed[start : start + TIMELINES_A_PAGE] for start in range(0, len(timed), TIMELINES_A_PAGE)
    ]
    for page, rows in enumerate(timelines):
        yield _numbered("timeline", page), _figure(draw_timeline, rows)
    pipelines = [(curve, shown) for curve in curves if (shown := pipelines_of(curve))]
    for page, (curve, shown) in enumerate(pipelines, start=len(timelines)):
        lanes = sum(len(ranks) + 1 for _, ranks in shown)
        yield _numbered("timeline", page), _figure(draw_pipelines, [[curve]], 1.8, 0.3 * lanes)


def _swept(curves: Sequence[Curve]) -> list[Curve]:
    return [curve for curve in curves if len(curve.points) > 1]


def _without_lone_points(curves: Sequence[Curve], note: Note) -> list[Curve]:
    """Beside a run's chunk sweep, the sizes that it timed in one way only would be clutter."""
    swept_runs = {curve.run for curve in _swept(curves)}
    kept = [curve for curve in curves if len(curve.points) > 1 or curve.run not in swept_runs]
    if len(kept) < len(curves):
        note("Message sizes with no chunk sweep of their own are left out of the overlap figure.")
    return kept


def _pages(name: str, draw: Draw, *kinds: Sequence[Curve]) -> Iterator[tuple[str, Figure]]:
    """Each kind of curve gets a row of its own. Curves that have no colour left get a new page."""
    most = len(COLOURS)
    pages = max(math.ceil(len(curves) / most) for curves in kinds)
    for page in range(pages):
        rows = [row for curves in kinds if (row := _share(curves, page, most))]
        yield _numbered(name, page), _figure(draw, rows)


def _numbered(name: str, page: int) -> str:
    return f"{name}-{page + 1}" if page else name


def _figure(
    draw: Draw, rows: Sequence[Sequence[Curve]], inches: float = 3.9, inches_a_curve: float = 0.2
) -> Figure:
    heights = [inches + inches_a_curve * len(row) for row in rows]
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, sum(heights)), layout="constrained")
    panels = figure.subfigures(len(rows), 1, squeeze=False, height_ratios=heights)
    for panel, row in zip(panels.flat, rows, strict=True):
        draw(panel, row)
    return figure


def _share(curves: Sequence[Curve], page: int, most: int) -> Sequence[Curve]:
    """Pages are filled evenly, so that the last does not hold one stray curve."""
    length = math.ceil(len(curves) / max(math.ceil(len(curves) / most), 1))
    return curves[page * length : (page + 1) * length]
