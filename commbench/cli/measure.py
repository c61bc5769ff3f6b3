"""The commands that measure: one for each benchmark, and `run`."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import typer

from commbench import api
from commbench.cli.command import (
    EXIT_FINDING,
    FORMAT,
    FORMATS,
    NCCL_TESTS,
    RESULT_FOLDER,
    TRACE,
    VERBOSE,
    Argument,
    Command,
)
from commbench.cli.results import export
from commbench.core.benchmark import Benchmark
from commbench.core.collectives import NCCL_TESTS_NAMES
from commbench.core.errors import Interruption, RunError, UsageError
from commbench.core.plan import RUN_OPTIONS
from commbench.core.registry import all_options
from commbench.core.settings import BOOLEAN, OUTPUT, WHERE, Setting, Values, one_of
from commbench.planning.suites import shipped_suites
from commbench.render.export import exported
from commbench.text.wording import wrapped

if TYPE_CHECKING:
    from commbench.runner import Invocation

_COMMAND_LINE_FLAGS = {
    "launcher": Setting(
        Values("NAME"),
        "auto joins a job of torchrun, mpirun, srun, pals or env (RANK and WORLD_SIZE); none "
        "always starts local ranks.",
        "auto",
        WHERE,
    ),
    "out": RESULT_FOLDER,
    "format": FORMAT,
    "dry_run": Setting(BOOLEAN, "List the cases and their memory; measure nothing.", False, OUTPUT),
    "verbose": replace(
        VERBOSE, help="Show every table and note, and the ranks' own output, such as NCCL_DEBUG's."
    ),
}
_FORMATS = (*FORMATS, NCCL_TESTS)
_WITH_NCCL_TESTS = {
    "format": replace(FORMAT, values=one_of(_FORMATS), help=f"{', '.join(_FORMATS)}.")
}


def benchmark_command(benchmark: Benchmark) -> Command:
    def make_job(out: str, launcher: str, **options: Any) -> Invocation:
        from commbench.planning.requests import make_requests
        from commbench.runner import Invocation

        return Invocation(make_requests(benchmark.name, options), out, launcher)

    flags = benchmark.flags | _COMMAND_LINE_FLAGS
    flags |= {"trace": TRACE} if benchmark.has_timelines else {}
    flags |= _WITH_NCCL_TESTS if benchmark.name in NCCL_TESTS_NAMES else {}
    arguments = {}
    if name := benchmark.argument:
        setting = flags.pop(name)
        arguments[name] = Argument(name.upper(), f"{setting.help} Default: {setting.default}.")
    run = partial(_run, make_job)
    return Command(
        benchmark.name, benchmark.help, benchmark.panel, run, flags, arguments, "sizes" in flags
    )


def suite_command() -> Command:
    def make_job(suite: str, resume: bool, out: str, launcher: str, **options: Any) -> Invocation:
        return api.suite_job(suite, resume, out, launcher, options)

    helps = {
        "sizes": "Message sizes, as in 1M..16M.",
        "chunks": "Chunk sizes or bucket caps.",
        "model": "The model of the training steps.",
    }
    # With no defaults, so that only the flags that are given override the suite.
    overrides = {
        name: replace(
            setting := all_options()[name], help=helps.get(name, setting.help), default=None
        )
        for name in (*helps, "global_batch", "link", *RUN_OPTIONS)
    }
    resume = Setting(
        BOOLEAN, "Continue the suite from its results in --out, skipping finished cases.", False
    )
    suites = f"A TOML file, or a shipped suite: {', '.join(shipped_suites())}."
    return Command(
        "run",
        "Run a suite of benchmarks. Flags override the suite's own settings.",
        "Suites",
        partial(_run, make_job),
        {"resume": resume, **overrides, **_COMMAND_LINE_FLAGS, **_WITH_NCCL_TESTS, "trace": TRACE},
        {"suite": Argument("SUITE", suites, is_required=True)},
    )


def _run(
    make_job: Callable[..., Invocation],
    format: str,
    dry_run: bool,
    verbose: bool,
    trace: bool = False,
    **given: Any,
) -> None:
    if format == NCCL_TESTS and given.get("overlap"):
        raise UsageError("--format nccl-tests has no place for the results of --overlap.")
    if not dry_run:
        _measure(make_job(**given), format, verbose, trace)
        return
    from commbench import runner

    if (plans := runner.dry_run(make_job(**given))) is None:
        return
    from commbench.render.plan import plan_lines, plan_notes, plan_rows

    if format in ("table", NCCL_TESTS):
        print(*plan_lines(plans), sep="\n")
    else:
        from commbench.reports.rows import summary_keys

        print(*plan_notes(plans), sep="\n", file=sys.stderr)
        sys.stdout.write(exported([{**summary_keys(), **row} for row in plan_rows(plans)], format))


def _measure(job: Invocation, format: str, verbose: bool, trace: bool) -> None:
    tables = sys.stdout if format == "table" else sys.stderr
    try:
        runs = api.run_job(job, tables, verbose, trace)
    except (RunError, Interruption) as error:
        # A launcher sends SIGTERM after a failure, which must not interrupt the error message.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if isinstance(error, Interruption):
            sys.stderr.writelines(line + "\n" for line in wrapped(str(error)))
        elif format != "table" and (error.earlier or error.path):
            # A program that reads the output gets the finished and the failed cases too.
            export(api.load([*error.earlier, *filter(None, [error.path])]), format, verbose)
        raise
    if runs is None:
        return
    if format != "table":
        export(runs, format, verbose)
    if any(result.status == "wrong" for run in runs for result in run.results):
        raise typer.Exit(EXIT_FINDING)
