"""Decides which figures a set of runs gives, and writes them."""

import io
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure, SubFigure

from commbench.analysis.summary import summarize_run
from commbench.core.registry import benchmarks
from commbench.core.results import Run
from commbench.render.plots.curves import Curve, latest_of_identical, sweep_curves
from commbench.render.plots.style import COLORS, FIGURE_WIDTH_INCHES, RC
from commbench.render.run_header import run_problems

Note = Callable[[str], None]
# Builds named figures. It is called once the shared style is in force.
Figures = Callable[[], Iterable[tuple[str, Figure]]]


@dataclass(frozen=True)
class Panel:
    """One row of a figure. `panels(curves, note)` in a benchmark's `plots` yields these."""

    # The file's name. Panels with the same one and the same `page` go in one file.
    figure: str
    # Orders figures, and the panels within them.
    position: int
    page: Hashable
    height_inches: float
    draw: Callable[[SubFigure], None]


def paged(
    figure: str, position: int, draw: Callable[..., None], curves: Sequence[Curve], **more: Any
) -> Iterator[Panel]:
    """Curves that have no color left go on further pages, which are filled evenly."""
    pages = math.ceil(len(curves) / len(COLORS))
    for page in range(pages):
        length = math.ceil(len(curves) / pages)
        own = curves[page * length : (page + 1) * length]
        yield Panel(figure, position, page, 3.9 + 0.2 * len(own), partial(draw, curves=own, **more))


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
        for problem in run_problems(run):
            note(f"{problem} Only its good cases are drawn.")
    modules = dict.fromkeys(m for one in benchmarks().values() for m in one.modules("plots"))
    panels, rest = [], list(runs)
    # A module can also draw whole runs in its own way, and so take them out of the curves.
    for module in (one for one in modules if hasattr(one, "run_panels")):
        own, rest = module.run_panels(rest)
        panels += own
    rest = [run for run in rest if all(row.is_benchmark for row in summarize_run(run))]
    curves = sweep_curves(latest_of_identical(rest, note))
    for module in (one for one in modules if hasattr(one, "panels") and rest):
        panels += module.panels(curves, note)
    figures: dict[str, dict[Hashable, list[Panel]]] = defaultdict(lambda: defaultdict(list))
    for panel in sorted(panels, key=lambda panel: panel.position):
        figures[panel.figure][panel.page].append(panel)
    for name, pages in figures.items():
        for number, page in enumerate(pages.values(), start=1):
            yield f"{name}-{number}" if number > 1 else name, figure_of(page)


def figure_of(panels: Sequence[Panel]) -> Figure:
    heights = [panel.height_inches for panel in panels]
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, sum(heights)), layout="constrained")
    rows = figure.subfigures(len(panels), 1, squeeze=False, height_ratios=heights)
    for row, panel in zip(rows.flat, panels, strict=True):
        panel.draw(row)
    return figure
