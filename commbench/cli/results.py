"""The commands that read results."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import typer

from commbench import api
from commbench.cli import flags
from commbench.core.errors import UsageError, choose
from commbench.core.text import counted, note, printable, wrapped
from commbench.core.units import parse_threshold
from commbench.render.export import EXPORTERS, Row

if TYPE_CHECKING:
    from commbench.core.results import Run

EXIT_FINDING = 1
NCCL_TESTS = "nccl-tests"


def show(
    paths: flags.Paths = None,
    output_format: flags.ShowFormat = "table",
    expect: flags.Expect = None,
) -> None:
    """Print stored runs."""
    output_format = choose("--format", output_format, (*flags.FORMATS, NCCL_TESTS))
    runs = api.load(paths or api.DEFAULT_FOLDER, expect)
    if output_format != "table":
        _print_as_nccl_tests(runs) if output_format == NCCL_TESTS else export(runs, output_format)
        api.note_troubles(runs)
        return
    from commbench.render.table import run_lines

    print("\n\n\n".join("\n".join(run_lines(run)) for run in runs))


def _print_as_nccl_tests(runs: Sequence[Run]) -> None:
    from commbench.analysis.summary import summarize_run
    from commbench.benchmarks.collectives.nccl_format import layout_lines, tests_of

    tests = [(run, rows) for run in runs for rows in tests_of(run)]
    room = "that layout holds only whole messages of its own collectives, timed with no compute"
    if not tests:
        raise UsageError(f"--format {NCCL_TESTS}: nothing to print, since {room}.")
    for test in tests:
        print(*layout_lines(*test), sep="\n")
    if left := sum(len(summarize_run(run)) for run in runs) - sum(len(rows) for _, rows in tests):
        note(f"Left out {counted(left, 'case')}: {room}.")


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


def diagnose(
    paths: flags.Paths = None,
    expect: flags.ExpectOfPairs = None,
    output_format: flags.Format = "table",
) -> None:
    """Say which links and hosts are bad, and what to try. Exits 1 on a fault."""
    output_format = choose("--format", output_format, flags.FORMATS)
    runs = api.load(paths or api.DEFAULT_FOLDER, expect)
    from commbench.diagnosis import faults as diagnosis
    from commbench.diagnosis.text import diagnosis_lines

    found = diagnosis.diagnose(runs)
    print_as(diagnosis_lines(found), list(map(vars, found.findings)), output_format)
    if found.faults:
        raise typer.Exit(EXIT_FINDING)


def report(
    paths: flags.Paths = None, out: flags.ReportFile = None, expect: flags.ExpectOfPairs = None
) -> None:
    """Write findings, plots and tables as one HTML file that works offline."""
    print(printable(str(api.report(paths or api.DEFAULT_FOLDER, out, expect))))


def import_logs(
    logs: flags.Logs = None,
    collective: flags.LogCollective = None,
    ranks: flags.LogRanks = None,
    out: flags.ResultFolder = api.DEFAULT_FOLDER,
    label: flags.Label = None,
    output_format: flags.Format = "table",
) -> None:
    """Turn logs of nccl-tests, rccl-tests or OSU into results."""
    output_format = choose("--format", output_format, flags.FORMATS)
    if "-" in (logs := logs or ["-"]) and (sys.stdin is None or sys.stdin.isatty()):
        raise UsageError("Name a log or a folder of logs, or pipe one in.")
    imported = api.import_what_can_be(logs, out, collective, ranks, label)
    if runs := imported.runs:
        api.note_troubles(runs)
        rows = sum(result.facts.reported_s is not None for run in runs for result in run.results)
        known = f" Already there, and left as they were: {counted(imported.known, 'run')}." * bool(
            imported.known
        )
        text = (
            f"Imported {counted(imported.logs, 'log')} into {out}: {counted(len(runs), 'run')} "
            f"with {counted(rows, 'result')}.{known}"
        )
        print(*wrapped(text), sep="\n", file=sys.stdout if output_format == "table" else sys.stderr)
        if output_format != "table":
            export(runs, output_format)
    api.check_import(imported)


def print_as(lines: Sequence[str], rows: Sequence[Row], output_format: str) -> None:
    """Beside rows for a program, the lines for people go to standard error."""
    print(*lines, sep="\n", file=sys.stdout if output_format == "table" else sys.stderr)
    if output_format != "table":
        sys.stdout.write(EXPORTERS[output_format](rows))


def export(runs: Sequence[Run], output_format: str) -> None:
    from commbench.analysis.summary import summary_rows

    sys.stdout.write(EXPORTERS[output_format](summary_rows(runs)))
