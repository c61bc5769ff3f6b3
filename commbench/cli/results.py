"""The commands that read results."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import typer

from commbench import api
from commbench.cli.command import (
    EXIT_FINDING,
    EXIT_UNPROVEN,
    FORMAT,
    FORMATS,
    NCCL_TESTS,
    RESULT_FOLDER,
    TRACE,
    VERBOSE,
    Argument,
    Command,
)
from commbench.core.errors import UsageError
from commbench.core.plan import EXPECT, LABEL
from commbench.core.settings import BOOLEAN, OUTPUT, Setting, Values, check_options, integer, one_of
from commbench.diagnosis.scatter import parse_tolerance
from commbench.jobs.running.options import COMM_KERNELS
from commbench.prediction.options import OPTIONS as PREDICT_OPTIONS
from commbench.render.export import Row, as_parquet, exported
from commbench.text.wording import counted, joined, printable, wrapped

if TYPE_CHECKING:
    from commbench.core.results import Result

PARQUET = "parquet"
_TOLERANCE = Setting(
    Values("PERCENT"),
    "How far a pair or a host may fall short of its peers, or of --expect. Default: 30% for a "
    "pair. "
    "For a host it is 10%, or more if the other hosts vary.",
    panel=OUTPUT,
)
_SHOW_FORMATS = (*FORMATS, PARQUET, NCCL_TESTS)
PANEL = "Results"
_COMPARING, _UNSTATED = "What to compare", "For logs that do not state it"
IMAGE = Setting(Values("NAME"), f"{', '.join(api.IMAGES)}.", "png", OUTPUT)
_PATHS = {"paths": Argument("RESULTS", "Result files or folders. Default: results.", list[str])}
_EXPECT_OF_PAIRS = replace(
    EXPECT,
    help="Under 70% of this rate is a fault, as in 200gbit or 25GB/s. Or a platform with "
    "a published figure, as in dgx-h100.",
    panel=_COMPARING,
)
COMMANDS: list[Command] = []


def command(
    name: str, arguments: Mapping[str, Argument], **flags: Setting
) -> Callable[[Callable[..., None]], None]:
    """Registers a function, whose docstring becomes the help."""
    return lambda function: COMMANDS.append(
        Command(name, function.__doc__ or "", PANEL, function, flags, arguments)
    )


@command(
    "show",
    _PATHS,
    format=Setting(one_of(_SHOW_FORMATS), f"{joined(*_SHOW_FORMATS)}.", "table", OUTPUT),
    expect=EXPECT,
    verbose=VERBOSE,
)
def _show(paths: list[str] | None, format: str, expect: str | None, verbose: bool) -> None:
    """Print stored runs."""
    if format == PARQUET and sys.stdout.isatty():
        raise UsageError("--format parquet is binary. Send it to a file: > summary.parquet")
    runs = api.load(paths or api.DEFAULT_FOLDER, expect)
    if format == "table":
        from commbench.reports.run_tables import overview_lines, run_lines

        shown = "\n\n\n".join("\n".join(run_lines(run, verbose)) for run in runs)
        print(shown, *overview_lines(runs), sep="\n")
        return
    export(runs, format, verbose)
    api.note_problems(runs)


@command(
    "plot",
    _PATHS,
    out=Setting(
        Values("FOLDER"), "Where to write. Default: plots/ next to the results.", panel=OUTPUT
    ),
    image=IMAGE,
    trace=TRACE,
    step=Setting(
        Values("STEP"),
        "The step in a job's timeline: median, slowest or a number.",
        "median",
        OUTPUT,
    ),
)
def _plot(paths: list[str] | None, out: str | None, image: str, trace: bool, step: str) -> None:
    """Plot overlap vs. chunk size, bandwidth vs. size and ranks, and the timelines of steps."""
    for path in api.plot(paths or api.DEFAULT_FOLDER, out, image, trace, step):
        print(printable(str(path)))


@command(
    "report",
    _PATHS,
    out=Setting(
        Values("FILE"),
        "A .html file, or a folder. Default: report.html next to the results.",
        panel=OUTPUT,
    ),
    expect=_EXPECT_OF_PAIRS,
    threshold=_TOLERANCE,
)
def _report(
    paths: list[str] | None, out: str | None, expect: str | None, threshold: str | None
) -> None:
    """Write findings, plots and tables as one HTML file that works offline."""
    print(printable(str(api.report(paths or api.DEFAULT_FOLDER, out, expect, threshold))))


@command(
    "compare",
    {
        "base": Argument("BASE", "A result file or folder.", is_required=True),
        "new": Argument("NEW", "The results to compare with BASE. Optional with --across."),
    },
    across=Setting(
        Values("KEYS", type=list[str]),
        "Match cases that differ in these settings: link, backend, algo, mode, ranks, dtype, env "
        "or any other.",
        panel=_COMPARING,
    ),
    threshold=Setting(
        Values("PERCENT"),
        "The smallest change in time that counts.",
        api.DEFAULT_THRESHOLD,
        _COMPARING,
    ),
    strict=Setting(BOOLEAN, "Also exit 1 if a case is missing or unclear.", False, _COMPARING),
    format=FORMAT,
)
def _compare(
    base: str, new: str | None, across: list[str] | None, threshold: str, strict: bool, format: str
) -> None:
    """Report whether each case got slower. Exits 1 if one did, or if one broke.

    Exits 4 if NEW looks much slower, but more measurements are needed to prove it.
    """
    gate = api.match_and_compare(base, new, across, threshold, strict)
    from commbench.reports.comparison import (
        comparison_lines,
        conclusion_lines,
        job_lines,
        side_lines,
    )
    from commbench.reports.rows import comparison_rows

    lines = comparison_lines(gate.comparisons) if format == "table" else []
    lines += [*job_lines(gate.matching), *side_lines(gate.matching), "", *conclusion_lines(gate)]
    print_as(lines, comparison_rows(gate.comparisons, gate.keys), format)
    if not gate.passes:
        raise typer.Exit(EXIT_FINDING if gate.fails else EXIT_UNPROVEN)


@command("diagnose", _PATHS, expect=_EXPECT_OF_PAIRS, threshold=_TOLERANCE, format=FORMAT)
def _diagnose(
    paths: list[str] | None, expect: str | None, threshold: str | None, format: str
) -> None:
    """Report bad links and hosts, or why a job hung or is slow. Exits 1 on a fault."""
    tolerance = parse_tolerance(threshold)
    runs = api.load(paths or api.DEFAULT_FOLDER, expect)
    from commbench.diagnosis.findings import diagnose
    from commbench.reports.diagnosis import diagnosis_lines

    found = diagnose(runs, tolerance)
    print_as(diagnosis_lines(found), list(map(vars, found.findings)), format)
    if found.faults:
        raise typer.Exit(EXIT_FINDING)


@command(
    "import",
    {
        "logs": Argument(
            "FILE...",
            "Traces, logs or dumps, plain or gzipped, or folders or tar archives of them; - or "
            "nothing "
            "reads standard input.",
            list[str],
        )
    },
    collective=Setting(
        Values("NAME"), "The collective, which older nccl-tests do not print.", panel=_UNSTATED
    ),
    ranks=Setting(integer(), "The number of ranks, which OSU does not print.", panel=_UNSTATED),
    hosts=Setting(Values("A,B"), "The two hosts of osu_bw or osu_latency.", panel=_UNSTATED),
    comm_kernels=COMM_KERNELS,
    out=RESULT_FOLDER,
    label=LABEL,
    format=FORMAT,
)
def _import(logs: list[str] | None, out: str, format: str, **hints: Any) -> None:
    """Turn profiler traces, flight recorder dumps, and logs of jobs or benchmarks into results."""
    if "-" in (logs := logs or ["-"]) and (sys.stdin is None or sys.stdin.isatty()):
        raise UsageError("Name a log, a trace or a folder of them, or pipe one in.")
    imported = api.import_readable(logs, out, **hints)
    from commbench.core.results import Run, runs_among

    if results := imported.results:
        api.note_problems(results)
        runs = runs_among(results)
        for job in (one for one in results if not isinstance(one, Run) and format == "table"):
            api.print_run(job, False, sys.stdout)
            print()
        rows = sum(result.facts.reported_s is not None for run in runs for result in run.results)
        files = " and ".join(
            counted(count, noun) for noun, count in sorted((+imported.files).items())
        )
        with_rows = f" with {counted(rows, 'result')}" if runs == results else ""
        text = f"Imported {files} into {out}: {counted(len(results), 'run')}{with_rows}."
        if imported.known:
            text += f" Already there, and left unchanged: {counted(imported.known, 'run')}."
        if imported.replaced:
            text += f" Read again, and replaced: {counted(imported.replaced, 'earlier result')}."
        print(*wrapped(text), sep="\n", file=sys.stdout if format == "table" else sys.stderr)
        if format != "table":
            export(results, format)
    imported.check()


@command(
    "predict",
    {},
    **PREDICT_OPTIONS,
    results=Setting(
        Values("RESULTS", type=list[str]),
        "Take the network from these results. With no model, show their fitted costs.",
        panel=PREDICT_OPTIONS["cluster"].panel,
        option="from",
    ),
    out=Setting(
        Values("FOLDER"), "Where to write the scaling curve.", f"{api.DEFAULT_FOLDER}/plots", OUTPUT
    ),
    image=IMAGE,
    format=FORMAT,
)
def _predict(results: list[str] | None, out: str, image: str, format: str, **options: Any) -> None:
    """Predict a model's training speed and memory on many GPUs, and find its best layout."""
    image = api.checked_image(image, out)
    if results and not check_options(PREDICT_OPTIONS, options):
        from commbench.prediction.fit import fit_collectives, fit_rows
        from commbench.prediction.fit_table import fit_lines

        fits = fit_collectives(api.load_runs(results))
        print_as(fit_lines(fits), fit_rows(fits), format)
        return
    made = api.forecast(results or None, options)
    from commbench.prediction.forecast import prediction_rows
    from commbench.prediction.tables import forecast_lines

    print_as(forecast_lines(made), prediction_rows(made), format)
    if len(made.predictions) > 1:
        print(f"Saved {printable(str(api.draw_forecast(made, out, image)))}", file=sys.stderr)


def print_as(lines: Sequence[str], rows: Sequence[Row], format: str) -> None:
    """With rows for a program, the lines for people go to standard error."""
    print(*lines, sep="\n", file=sys.stdout if format == "table" else sys.stderr)
    if format != "table":
        sys.stdout.write(exported(rows, format))


def export(runs: Sequence[Result], format: str, verbose: bool = False) -> None:
    from commbench.reports.markdown import run_markdown
    from commbench.reports.rows import summary_rows

    if format == "markdown":
        sys.stdout.write("\n---\n\n".join(run_markdown(run, verbose) for run in runs))
    elif format == NCCL_TESTS:
        from commbench.benchmarks.collectives.nccl_format import nccl_tests_lines
        from commbench.core.results import runs_among

        print(*nccl_tests_lines(runs_among(runs)), sep="\n")
    elif format == PARQUET:
        sys.stdout.buffer.write(as_parquet(summary_rows(runs)))
    else:
        sys.stdout.write(exported(summary_rows(runs), format))
