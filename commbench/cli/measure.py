"""The commands that measure."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

import typer

from commbench import api
from commbench.cli import flags
from commbench.cli.results import export
from commbench.spec.collectives import Collective
from commbench.spec.errors import RunError, choose
from commbench.spec.plan import STEP_BENCHMARKS, TUNE

EXIT_FINDING = 1

# A flag's name, its declaration, and its value when it is not given.
Flag = tuple[str, Any, Any]

_SHARED: tuple[Flag, ...] = (
    ("link", flags.Link, None),
    ("ranks", flags.Ranks, None),
    ("backend", flags.Backend, None),
    ("device", flags.Device, None),
    ("pin", flags.Pin, None),
    ("threads", flags.Threads, None),
    ("iters", flags.Iters, None),
    ("warmup", flags.Warmup, None),
    ("timeout", flags.Timeout, None),
    ("out", flags.ResultFolder, api.DEFAULT_FOLDER),
    ("output_format", flags.Format, "table"),
    ("label", flags.Label, None),
    ("dry_run", flags.DryRun, False),
    ("verbose", flags.Verbose, False),
)


def step_flags(benchmark: str) -> tuple[Flag, ...]:
    return (
        ("model", flags.Model, None),
        ("chunks", flags.MoreCaps if benchmark == TUNE else flags.Caps, None),
        ("batch", flags.Batch, None),
        ("global_batch", flags.GlobalBatch, None),
        ("seq", flags.Seq, None),
        ("precision", flags.Precision, None),
        ("accumulate", flags.Accumulate, None),
        ("compress", flags.Compress, None),
        ("optimizer", flags.Optimizer, None),
        ("bucket_view", flags.BucketView, None),
        ("static_graph", flags.StaticGraph, None),
        ("find_unused", flags.FindUnused, None),
    )


def collective_flags(collective: Collective) -> tuple[Flag, ...]:
    return (
        ("sizes", flags.Sizes, None),
        ("chunks", flags.Chunks, None),
        ("dtype", flags.Dtype, None),
        *([("op", flags.Op, None)] if collective.reduces else []),
        *([("root", flags.Root, None)] if collective.rooted else []),
        ("mode", flags.Mode, None),
        ("overlap", flags.Overlap, False),
        ("compute", flags.Compute, None),
    )


def measuring_command(benchmark: str, own_flags: tuple[Flag, ...]) -> Callable[..., None]:
    """A function whose signature, which Typer reads, has `own_flags` and the shared ones."""

    def command(**given: Any) -> None:
        _measure(benchmark, **given)

    tracing = [("trace", flags.Trace, False)] if benchmark in STEP_BENCHMARKS else []
    declared = (*own_flags, *_SHARED, *tracing)
    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [
        inspect.Parameter(name, keyword, annotation=kind, default=default)
        for name, kind, default in declared
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {name: kind for name, kind, _ in declared}
    return command


def _measure(
    benchmark: str,
    out: str,
    output_format: str,
    dry_run: bool,
    verbose: bool,
    trace: bool = False,
    **options: Any,
) -> None:
    output_format = choose("--format", output_format, flags.FORMATS)
    if dry_run:
        plan = api.plan(benchmark, **options)
        from commbench.render.export import EXPORTERS
        from commbench.render.plan import plan_lines, plan_rows

        if output_format == "table":
            print(*plan_lines(plan), sep="\n")
        else:
            sys.stdout.write(EXPORTERS[output_format](plan_rows(plan)))
        return
    tables = sys.stdout if output_format == "table" else sys.stderr
    try:
        run = api.run(benchmark, out=out, show=tables, verbose=verbose, trace=trace, **options)
    except RunError as error:
        # A program that reads the output gets the finished and the failed cases too.
        if error.path and output_format != "table":
            export(api.load(error.path), output_format)
        raise
    if output_format != "table":
        export([run], output_format)
    if any(result.status == "wrong" for result in run.results):
        raise typer.Exit(EXIT_FINDING)
