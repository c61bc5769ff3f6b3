"""The commands that measure."""

from __future__ import annotations

import inspect
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import typer

from commbench import api
from commbench.cli import flags
from commbench.cli.results import EXIT_FINDING, export
from commbench.core.backends import RING_COLLECTIVES
from commbench.core.collectives import BARRIER, COLLECTIVES, PAIRS
from commbench.core.errors import Interruption, RunError, choose
from commbench.core.plan import DDP_STEP, EMBEDDING_STEP, FSDP_STEP, PS_STEP, STEP_3D, TUNE
from commbench.core.text import wrapped

if TYPE_CHECKING:
    from commbench.session.conduct import Job

# A flag's name, its declaration, and its value when it is not given.
Flag = tuple[str, Any, Any]

_SHARED: tuple[Flag, ...] = (
    ("ranks", flags.Ranks, None),
    ("launcher", flags.Launcher, None),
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
_LINK: Flag = ("link", flags.Link, None)
_EXPECT: Flag = ("expect", flags.Expect, None)
_LAUNCHES: Flag = ("launches", flags.Launches, None)
_TRACE: Flag = ("trace", flags.Trace, False)


_BATCH = {"batch": flags.Batch, "global_batch": flags.GlobalBatch, "precision": flags.Precision}
_TRAINING = {"model": flags.Model, **_BATCH, "seq": flags.Seq, "optimizer": flags.Optimizer}
_DDP = _TRAINING | {
    "accumulate": flags.Accumulate,
    "compress": flags.Compress,
    "bucket_view": flags.BucketView,
    "static_graph": flags.StaticGraph,
    "find_unused": flags.FindUnused,
}
_STEP_FLAGS: dict[str, dict[str, Any]] = {
    DDP_STEP: _DDP | {"chunks": flags.Caps},
    TUNE: _DDP | {"chunks": flags.MoreCaps},
    FSDP_STEP: {
        **_TRAINING,
        "precision": flags.ShardPrecision,
        "layers_per_group": flags.LayersPerGroup,
        "zero": flags.Zero,
        "shard_size": flags.ShardSize,
        "offload": flags.Offload,
        "recompute": flags.Recompute,
    },
    STEP_3D: {
        **_TRAINING,
        "model": flags.TransformerModel,
        "batch": flags.ReplicaBatch,
        "tp": flags.Tp,
        "pp": flags.Pp,
        "schedule": flags.Schedule,
        "interleave": flags.Interleave,
        "microbatches": flags.Microbatches,
        "sequence_parallel": flags.SequenceParallel,
        "recompute": flags.Recompute,
    },
    PS_STEP: {
        **_TRAINING,
        "chunks": flags.PushedChunks,
        "servers": flags.Servers,
        "host_sum": flags.HostSum,
    },
    EMBEDDING_STEP: {
        **_BATCH,
        "tables": flags.Tables,
        "rows": flags.Rows,
        "dim": flags.Dim,
        "lookups": flags.Lookups,
        "sharding": flags.Sharding,
        "forward_only": flags.ForwardOnly,
    },
}


def step_flags(benchmark: str) -> tuple[Flag, ...]:
    return (
        *((name, flag, None) for name, flag in _STEP_FLAGS[benchmark].items()),
        _LINK,
        *_SHARED,
        *([] if benchmark == TUNE else [_LAUNCHES]),
        *([_EXPECT] if benchmark == DDP_STEP else []),
        *([_TRACE] if benchmark in (DDP_STEP, TUNE, STEP_3D) else []),
    )


def collective_flags(benchmark: str) -> tuple[Flag, ...]:
    collective = COLLECTIVES[benchmark]
    of_all = (("mode", flags.Mode, None), ("groups", flags.Groups, None))
    if benchmark == BARRIER:
        return (*of_all, *_SHARED, _LAUNCHES)
    if benchmark == PAIRS:
        own = ("sizes", flags.PairSizes, None), ("between", flags.Between, None)
        return (*own, _LINK, *_SHARED, _LAUNCHES, _EXPECT)
    return (
        ("sizes", flags.Sizes, None),
        ("chunks", flags.Chunks, None),
        ("dtype", flags.Dtype, None),
        *([("op", flags.Op, None)] if collective.reduces else []),
        *([("root", flags.Root, None)] if collective.rooted else []),
        *([("algo", flags.Algo, None)] if benchmark in RING_COLLECTIVES else []),
        *of_all,
        ("overlap", flags.Overlap, False),
        ("compute", flags.Compute, None),
        *(_LINK, *_SHARED, _LAUNCHES, _EXPECT),
    )


def measuring_command(benchmark: str, declared: tuple[Flag, ...]) -> Callable[..., None]:
    def make_job(out: str, launcher: str | None, **options: Any) -> Job:
        from commbench.planning.requests import make_requests
        from commbench.session.conduct import Job

        return Job(make_requests(benchmark, options), out, launcher)

    return _command(make_job, declared)


def suite_command() -> Callable[..., None]:
    def make_job(suite: str, resume: bool, out: str, launcher: str | None, **options: Any) -> Job:
        return api.suite_job(suite, resume, out, launcher, options)

    own = (("suite", flags.SuiteName, inspect.Parameter.empty), ("resume", flags.Resume, False))
    sweeps = (("sizes", flags.SuiteSizes, None), ("chunks", flags.SuiteChunks, None))
    steps = (("model", flags.Model, None), ("global_batch", flags.GlobalBatch, None))
    return _command(make_job, (*own, *sweeps, *steps, _LINK, *_SHARED, _LAUNCHES, _EXPECT, _TRACE))


def _command(make_job: Callable[..., Job], declared: tuple[Flag, ...]) -> Callable[..., None]:
    """A function whose signature, which Typer reads, has the declared flags."""

    def command(
        output_format: str, dry_run: bool, verbose: bool, trace: bool = False, **given: Any
    ) -> None:
        output_format = choose("--format", output_format, flags.FORMATS)
        if dry_run:
            _list_cases(make_job(**given), output_format)
        else:
            _measure(make_job(**given), output_format, verbose, trace)

    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [
        inspect.Parameter(name, keyword, annotation=kind, default=default)
        for name, kind, default in declared
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {name: kind for name, kind, _ in declared}
    return command


def _list_cases(job: Job, output_format: str) -> None:
    from commbench.session.conduct import dry_run

    if (plans := dry_run(job)) is None:
        return
    from commbench.render.export import EXPORTERS
    from commbench.render.plan import plan_lines, plan_rows

    if output_format == "table":
        print(*plan_lines(plans), sep="\n")
    else:
        sys.stdout.write(EXPORTERS[output_format](plan_rows(plans)))


def _measure(job: Job, output_format: str, verbose: bool, trace: bool) -> None:
    tables = sys.stdout if output_format == "table" else sys.stderr
    try:
        runs = api.carry_out(job, tables, verbose, trace)
    except (RunError, Interruption) as error:
        # A launcher answers a failure with SIGTERM, which must not cut the explanation short.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if isinstance(error, Interruption):
            sys.stderr.writelines(line + "\n" for line in wrapped(str(error)))
        elif output_format != "table" and (error.earlier or error.path):
            # A program that reads the output gets the finished and the failed cases too.
            export(api.load([*error.earlier, *filter(None, [error.path])]), output_format)
        raise
    if runs is None:
        return
    if output_format != "table":
        export(runs, output_format)
    if any(result.status == "wrong" for run in runs for result in run.results):
        raise typer.Exit(EXIT_FINDING)
