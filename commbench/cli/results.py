"""The commands that read results."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import typer

from commbench import api
from commbench.cli import flags
from commbench.render.export import EXPORTERS
from commbench.render.text import printable
from commbench.spec.errors import choose
from commbench.spec.units import parse_threshold

if TYPE_CHECKING:
    from commbench.spec.results import Run

EXIT_FINDING = 1


def show(
    paths: flags.Paths = None, output_format: flags.Format = "table", expect: flags.Expect = None
) -> None:
    """Print stored runs."""
    output_format = choose("--format", output_format, flags.FORMATS)
    runs = api.load(paths or api.DEFAULT_FOLDER, expect)
    if output_format != "table":
        export(runs, output_format)
        api.note_troubles(runs)
        return
    from commbench.render.table import run_lines

    print("\n\n\n".join("\n".join(run_lines(run)) for run in runs))


def plot(
    paths: flags.Paths = None,
    out: flags.PlotFolder = None,
    image: flags.Image = "png",
    trace: flags.Trace = False,
) -> None:
    """Draw overlap against chunk size, bandwidth against size and ranks, and steps' timelines."""
    for path in api.plot(paths or api.DEFAULT_FOLDER, out, image, trace):
        print(printable(str(path)))


def compare(
    base: flags.Base,
    new: flags.New = None,
    across: flags.Across = None,
    threshold: flags.Threshold = api.DEFAULT_THRESHOLD,
    output_format: flags.Format = "table",
) -> None:
    """Say of each case whether it got slower. Exits 1 if one did, or if one broke."""
    output_format = choose("--format", output_format, flags.FORMATS)
    matching, comparisons = api.match_and_compare(base, new, across, threshold)
    from commbench.analysis.comparison import comparison_rows
    from commbench.render.comparison import conclusion_lines, side_lines, table_lines

    words = [*side_lines(matching), "", *conclusion_lines(comparisons, parse_threshold(threshold))]
    if output_format == "table":
        print(*table_lines(comparisons), *words, sep="\n")
    else:
        sys.stdout.write(EXPORTERS[output_format](comparison_rows(comparisons)))
        print(*words, sep="\n", file=sys.stderr)
    if any(one.is_regression for one in comparisons):
        raise typer.Exit(EXIT_FINDING)


def export(runs: Sequence[Run], output_format: str) -> None:
    from commbench.analysis.summary import summary_rows

    sys.stdout.write(EXPORTERS[output_format](summary_rows(runs)))
