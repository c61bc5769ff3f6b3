"""Puts panels together into figures, and writes them."""

import io
import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure, SubFigure

from commbench.render.plots.curves import Curve
from commbench.render.plots.style import COLORS, FIGURE_WIDTH_INCHES, RC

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


def figure_of(panels: Sequence[Panel]) -> Figure:
    heights = [panel.height_inches for panel in panels]
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, sum(heights)), layout="constrained")
    rows = figure.subfigures(len(panels), 1, squeeze=False, height_ratios=heights)
    for row, panel in zip(rows.flat, panels, strict=True):
        panel.draw(row)
    return figure
