"""The Python API, on which the command line is built.

Imports are inside the functions: `--help` and a bad option must not wait for NumPy, and a rank must
set its CPU affinity before anything starts a thread.
"""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, TypeAlias

from commbench.core.errors import UsageError, choose
from commbench.core.files import prepare_folder, user_path
from commbench.core.model_function import model_by_name
from commbench.core.plan import EXPECT, LABEL
from commbench.core.settings import parse_options
from commbench.core.units import parse_threshold
from commbench.diagnosis.scatter import parse_tolerance
from commbench.text.wording import counted, note, printable

if TYPE_CHECKING:
    import pandas as pd

    from commbench.comparing.gate import Gate
    from commbench.core.plan import Plan
    from commbench.core.results import Result, Run
    from commbench.importers.importing import Imported
    from commbench.planning.requests import Request
    from commbench.prediction.forecast import Forecast
    from commbench.runner import Invocation

PathLike: TypeAlias = str | os.PathLike[str]
Results: TypeAlias = "Result | PathLike | Iterable[Result | PathLike]"

DEFAULT_FOLDER = "results"
DEFAULT_THRESHOLD = "5%"
IMAGES = ("png", "svg", "pdf")


def plan(benchmark: str, **options: Any) -> Plan:
    """Check a request for local ranks. Measures nothing, but builds a user's model once."""
    from commbench.runner import Invocation, dry_run

    with model_by_name(options) as named:
        plans = dry_run(Invocation([_single(benchmark, named)], DEFAULT_FOLDER, "none"))
    assert plans
    return plans[0]


def run(
    benchmark: str,
    *,
    out: PathLike = DEFAULT_FOLDER,
    show: bool | TextIO = True,
    verbose: bool = False,
    trace: bool = False,
    launcher: str | None = None,
    **options: Any,
) -> Run | None:
    """Measure `benchmark` on real processes, and save the run in `out`.

    `options` are the command's flags, as in `sizes="1M..64M"` or `pin=False`, and `model` can be
    your `build` function itself. `show` prints progress and tables; a stream takes the tables in
    place of standard output. `trace` also writes a training step's timelines to `traces/` in `out`.
    Under a launcher every rank calls this, and all but rank 0 get None.
    Raises UsageError before anything starts, and RunError if the run ends early.
    """
    from commbench.runner import Invocation

    with model_by_name(options) as named:
        runs = run_job(Invocation([_single(benchmark, named)], out, launcher), show, verbose, trace)
    return runs[0] if runs else None


def run_suite(
    suite: PathLike,
    *,
    resume: bool = False,
    out: PathLike = DEFAULT_FOLDER,
    show: bool | TextIO = True,
    verbose: bool = False,
    trace: bool = False,
    launcher: str | None = None,
    **options: Any,
) -> list[Run]:
    """Like `run`, for a suite's file or a shipped suite's name. `options` override its own."""
    with model_by_name(options) as named:
        return run_job(suite_job(suite, resume, out, launcher, named), show, verbose, trace) or []


def suite_job(
    suite: PathLike, resume: bool, out: PathLike, launcher: str | None, options: dict[str, Any]
) -> Invocation:
    from commbench.planning.suites import load_suite
    from commbench.runner import Invocation

    loaded = load_suite(suite, options)
    return Invocation(loaded.requests, out, launcher, loaded, resume)


def _single(benchmark: str, options: dict[str, Any]) -> Request:
    from commbench.planning.requests import make_requests

    request, *more = make_requests(benchmark, options)
    if more:
        raise UsageError("ranks: a run has one number of ranks; make a call for each.")
    return request


def run_job(job: Invocation, show: bool | TextIO, verbose: bool, trace: bool) -> list[Run] | None:
    from commbench import runner

    runs = runner.run_job(job, sys.stdout if show is True else show or None, verbose)
    if runs and not show:
        note_problems(runs)
    if runs and trace:
        for path in _write_traces(runs, user_path(job.out) / "traces"):
            if show:
                print(f"Saved {printable(str(path))}", file=sys.stderr)
    return runs


def profile(
    command: Sequence[str], *, out: PathLike = DEFAULT_FOLDER, show: bool = True, **options: Any
) -> Result | None:
    """Run your job's `command`, trace a few steps of every rank, and save the run in `out`.

    `options` are the flags of `commbench profile`. If several tasks of one job call this, one gets
    the run and the others None.
    """
    return run_users_job("profile", command, out, options, print_run if show else lambda run: None)


def tune(
    command: Sequence[str], *, out: PathLike = DEFAULT_FOLDER, show: bool = True, **options: Any
) -> Result | None:
    """Like `profile`, for `commbench tune -- COMMAND`. To tune a model, use `run("tune")`."""
    return run_users_job("tune", command, out, options, print_run if show else lambda run: None)


def run_users_job(
    task: str,
    command: Sequence[str],
    out: PathLike,
    options: dict[str, Any],
    show: Callable[[Result], None],
    output: int = 1,
) -> Result | None:
    from commbench.jobs.running.options import PROFILE_OPTIONS, TUNE_OPTIONS

    parsed = parse_options(TUNE_OPTIONS if task == "tune" else PROFILE_OPTIONS, options)
    words = shlex.split(command) if isinstance(command, str) else list(map(str, command))
    if not words:
        raise UsageError(
            "Give the job's command, as in: "
            f"commbench {task} -- torchrun --nproc-per-node 8 train.py"
        )
    from commbench.jobs.running import profiling
    from commbench.jobs.running.supervisor import JobRequest
    from commbench.jobs.tune import rounds

    request = JobRequest(task, words, parsed, prepare_folder(out), output, show)
    return (rounds.tune if task == "tune" else profiling.profile)(request)


def print_run(run: Result, verbose: bool = False, stream: TextIO | None = None) -> None:
    from commbench.reports.run_tables import run_lines

    print(*run_lines(run, verbose), sep="\n", file=stream)


def import_logs(
    logs: PathLike | Iterable[PathLike],
    out: PathLike = DEFAULT_FOLDER,
    collective: str | None = None,
    ranks: int | None = None,
    label: str | None = None,
    hosts: str | None = None,
    comm_kernels: str | None = None,
) -> list[Result]:
    """Store PyTorch profiler traces, and logs of nccl-tests, rccl-tests or OSU, as runs in `out`.

    `collective`, `ranks` and `hosts` are for logs that do not state them. `comm_kernels` is a
    regular expression for further kernels that communicate. If some logs cannot be imported, this
    stores the others and raises UsageError.
    """
    imported = import_readable(logs, out, collective, ranks, label, hosts, comm_kernels)
    imported.check()
    return imported.results


def import_readable(
    logs: PathLike | Iterable[PathLike],
    out: PathLike,
    collective: str | None,
    ranks: int | None,
    label: str | None,
    hosts: str | None,
    comm_kernels: str | None,
) -> Imported:
    label = LABEL.parse("label", label)
    from commbench.importers import importing, logged
    from commbench.jobs.running.options import COMM_KERNELS

    paths = list(map(user_path, [logs] if isinstance(logs, str | os.PathLike) else logs))
    hints = logged.Hints.parse(collective, ranks, hosts)
    hints = replace(hints, comm_kernels=COMM_KERNELS.parse("comm_kernels", comm_kernels))
    return importing.import_logs(paths, prepare_folder(out), hints, label, note)


def load(results: Results = DEFAULT_FOLDER, expect: str | None = None) -> list[Result]:
    """The runs in result files and folders, oldest first. `expect` replaces their expected rate."""
    expected = EXPECT.parse("expect", expect)
    runs = _load(results, skips_damaged=True)
    return [replace(one, **vars(expected)) for one in runs] if expected else runs


def load_runs(results: Results) -> list[Run]:
    """Without the traced jobs."""
    from commbench.core.results import runs_among

    return runs_among(load(results))


def _load(results: Results, skips_damaged: bool) -> list[Result]:
    from commbench.core.results import Result
    from commbench.loading import load_results

    items = _listed(results)
    paths = [user_path(item) for item in items if not isinstance(item, Result)]
    given = [item for item in items if isinstance(item, Result)]
    return [*given, *(load_results(paths, note, skips_damaged) if paths else ())]


def summarize(results: Results = DEFAULT_FOLDER) -> pd.DataFrame:
    """One row per case, with the keys of `--format json` as columns."""
    import pandas as pd

    from commbench.reports.rows import summary_keys, summary_rows

    return pd.DataFrame(summary_rows(load(results)), columns=list(summary_keys()))


def compare(
    base: Results,
    new: Results | None = None,
    across: str | Iterable[str] | None = None,
    threshold: str | float = DEFAULT_THRESHOLD,
    strict: bool = False,
) -> pd.DataFrame:
    """One row per case that both sides have, with the keys of `compare --format json`."""
    import pandas as pd

    from commbench.reports.rows import comparison_rows

    gate = match_and_compare(base, new, across, threshold, strict)
    for problem in gate.problems:
        note(problem)
    return pd.DataFrame(comparison_rows(gate.comparisons, gate.keys))


def match_and_compare(
    base: Results,
    new: Results | None,
    across: str | Iterable[str] | None,
    threshold: str | float,
    strict: bool = False,
) -> Gate:
    share = parse_threshold("--threshold", threshold)
    if new is None and not across:
        raise UsageError("Give NEW too, or --across to compare the settings within one result.")

    from commbench.comparing import gate, matching

    free = matching.read_across(across)
    base_runs = _load(base, skips_damaged=not strict)
    new_runs = base_runs if new is None else _load(new, skips_damaged=False)
    matched = matching.match(base_runs, new_runs, free)
    judged = gate.judge(matched, share, strict and bool(matched.pairs))
    if not (any(one.decides for one in judged.comparisons) or judged.problems):
        differing = matching.nearest_difference(matched)
        hint = "No message size is on both sides."
        if differing:
            hint = f"The closest cases differ in {', '.join(differing)}; to compare them anyway, "
            hint += f"add --across {','.join(differing)}."
        raise UsageError(f"The two sides have no case in common. {hint}")
    return judged


def diagnose(
    results: Results = DEFAULT_FOLDER,
    expect: str | None = None,
    threshold: str | float | None = None,
) -> pd.DataFrame:
    """One row per finding, with the keys of `diagnose --format json` as columns."""
    import pandas as pd

    from commbench.diagnosis import findings as diagnosis
    from commbench.diagnosis.kind import Finding

    tolerance = parse_tolerance(threshold)
    found = diagnosis.diagnose(load(results, expect), tolerance).findings
    return pd.DataFrame(list(map(vars, found)), columns=[f.name for f in fields(Finding)])


def report(
    results: Results = DEFAULT_FOLDER,
    out: PathLike | None = None,
    expect: str | None = None,
    threshold: str | float | None = None,
) -> Path:
    """Write one HTML file. `out` is its name or its folder, by default that of the results."""
    items, tolerance = _listed(results), parse_tolerance(threshold)
    runs = load(items, expect)
    target = _beside(items) if out is None else user_path(out)
    if target.suffix.lower() not in (".html", ".htm"):
        target /= "report.html"
    prepare_folder(target.parent)
    from commbench.diagnosis import findings as diagnosis
    from commbench.reports.html import report_html

    page = report_html(diagnosis.diagnose(runs, tolerance), note)
    with _writing_in(target.parent):
        target.write_text(page, "utf-8")
    return target


def fit(results: Results = DEFAULT_FOLDER) -> pd.DataFrame:
    """Each collective's latency and bandwidth, as `predict --from` prints them with no model."""
    import pandas as pd

    from commbench.prediction.fit import fit_collectives, fit_rows

    return pd.DataFrame(fit_rows(fit_collectives(load_runs(results))))


def predict(results: Results | None = None, **options: Any) -> pd.DataFrame:
    """One row per predicted layout. `options` are the command's flags, and `results` is --from."""
    import pandas as pd

    from commbench.prediction.forecast import prediction_rows

    return pd.DataFrame(prediction_rows(forecast(results, options)))


def forecast(results: Results | None, options: dict[str, Any]) -> Forecast:
    from commbench.prediction.forecast import make_forecast

    measured = None if results is None else partial(load_runs, results)
    return make_forecast(options, measured)


def draw_forecast(made: Forecast, out: PathLike, image: str) -> Path:
    folder = prepare_folder(out)
    from commbench.prediction.plots import forecast_figure
    from commbench.render.plots.figures import write_figures

    with _writing_in(folder):
        (path,) = write_figures(
            lambda: [("prediction", forecast_figure(made))], folder, image, note
        )
    return path


def _beside(items: list[Result | PathLike]) -> Path:
    given = items[0]
    first = user_path(given if isinstance(given, str | os.PathLike) else given.path or ".")
    return first if first.is_dir() else first.parent


def plot(
    results: Results = DEFAULT_FOLDER,
    out: PathLike | None = None,
    image: str = "png",
    trace: bool = False,
    step: str | int = "median",
) -> list[Path]:
    """Draw all figures for the results into `out`, by default `plots/` next to them.

    With `trace`, the timelines of training steps are written there too, as Chrome traces. `step`
    chooses the step in a job's timeline: "median", "slowest" or its number.
    """
    if not re.fullmatch("median|slowest|[0-9]{1,18}", str(step)):
        raise UsageError(f"--step takes median, slowest or a step's number, not {step!r}.")
    image = checked_image(image, out)
    items = _listed(results)
    loaded = load(items)
    from commbench.core.results import runs_among
    from commbench.jobs.record import Job

    runs = runs_among(loaded)
    has_times = any(result.has_times for one in runs for result in one.results)
    if not (has_times or any(isinstance(one, Job) for one in loaded)):
        note_problems(runs)
        raise UsageError(
            "Nothing to draw: no case in these results finished with a correct result."
        )
    folder = prepare_folder(_beside(items) / "plots" if out is None else out)
    print(f"Drawing {counted(len(loaded), 'run')}", file=sys.stderr, flush=True)

    from commbench.render.plots.figures import write_figures
    from commbench.reports.figures import build_figures

    with _writing_in(folder):
        paths = write_figures(partial(build_figures, loaded, note, str(step)), folder, image, note)
    return paths + (_write_traces(runs, folder) if trace else [])


def checked_image(image: str, out: PathLike | None) -> str:
    if out is not None and Path(out).suffix[1:].lower() in IMAGES:
        raise UsageError(f"--out takes a folder, not the picture {out}; --image sets the format.")
    return choose("--image", image, IMAGES)


def _write_traces(runs: Iterable[Run], folder: Path) -> list[Path]:
    from commbench.render.trace import write_traces

    with _writing_in(folder):
        paths = write_traces(runs, folder)
    if not paths:
        note("No trace was written: only finished DDP and pipeline steps have a timeline.")
    return paths


@contextmanager
def _writing_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {error.filename or folder}: {error.strerror}.") from None


def _listed(results: Results) -> list[Result | PathLike]:
    from commbench.core.results import Result

    # A DataFrame is iterable too, but its column names would be taken for paths.
    several = isinstance(results, Iterable) and not hasattr(results, "columns")
    items: list[Any] = list(results) if several and not isinstance(results, str) else [results]  # type: ignore[arg-type]
    for item in items:
        if not isinstance(item, Result | str | os.PathLike):
            raise UsageError(
                f"Expected a run, a path or a list of them, not {type(item).__name__}."
            )
    return items


def note_problems(results: Iterable[Result]) -> None:
    from commbench.core.results import runs_among
    from commbench.reports.run_header import run_problems

    for one in runs_among(results):
        for problem in run_problems(one):
            note(problem)
