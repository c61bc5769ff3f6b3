"""The Python API, on which the command line is built.

Imports sit inside the functions: `--help` and a bad option must not wait for NumPy, and a rank
must place itself before anything starts a thread.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO, TypeAlias

from commbench.render.text import note_lines
from commbench.spec.errors import UsageError, choose
from commbench.spec.machine import probe_machine, user_path
from commbench.spec.units import counted
from commbench.store.output import prepare_folder

if TYPE_CHECKING:
    import pandas as pd

    from commbench.spec.plan import Plan
    from commbench.spec.results import Run

PathLike: TypeAlias = str | os.PathLike[str]
Results: TypeAlias = "Run | PathLike | Iterable[Run | PathLike]"

DEFAULT_FOLDER = "results"
IMAGES = ("png", "svg", "pdf")


def plan(benchmark: str, **options: Any) -> Plan:
    """Check a request and list its cases, without starting anything."""
    from commbench.spec.planner import make_plan

    return make_plan(benchmark, options, probe_machine())


def run(
    benchmark: str,
    *,
    out: PathLike = DEFAULT_FOLDER,
    show: bool | TextIO = True,
    verbose: bool = False,
    **options: Any,
) -> Run:
    """Measure `benchmark` on real processes, and save the run in `out`.

    `options` are the command's flags, as in `sizes="1M..64M"` or `pin=False`. `show` prints
    progress and tables; a stream takes the tables in place of standard output.
    Raises UsageError before anything starts, and RunError if the run breaks off.
    """
    checked = plan(benchmark, **options)
    folder = prepare_folder(out)

    from commbench.session import execute

    tables = sys.stdout if show is True else show or None
    finished = execute(checked, folder, tables, verbose)
    if not show:
        note_troubles([finished])
    return finished


def load(results: Results = DEFAULT_FOLDER) -> list[Run]:
    """The runs in result files and folders, oldest first."""
    from commbench.spec.results import Run
    from commbench.store.folders import load_runs

    items = _listed(results)
    paths = [user_path(item) for item in items if not isinstance(item, Run)]
    given = [item for item in items if isinstance(item, Run)]
    return [*given, *(load_runs(paths, _note) if paths else ())]


def summarize(results: Results = DEFAULT_FOLDER) -> pd.DataFrame:
    """One row a case, with the keys of `--format json` as columns."""
    import pandas as pd

    from commbench.analysis.summary import SUMMARY_KEYS, summary_rows

    return pd.DataFrame(summary_rows(load(results)), columns=list(SUMMARY_KEYS))


def plot(
    results: Results = DEFAULT_FOLDER, out: PathLike | None = None, image: str = "png"
) -> list[Path]:
    """Draw every figure that the results allow into `out`, by default `plots/` beside them."""
    image = choose("--image", image, IMAGES)
    if out is not None and Path(out).suffix[1:].lower() in IMAGES:
        raise UsageError(f"--out takes a folder, not the picture {out}; --image sets the format.")
    items = _listed(results)
    runs = load(items)
    if not any(result.status == "ok" for one in runs for result in one.results):
        note_troubles(runs)
        raise UsageError("Nothing to draw: no case in these results finished with a right answer.")
    if out is None:
        given = items[0]
        first = user_path(given if isinstance(given, str | os.PathLike) else given.path or ".")
        out = (first if first.is_dir() else first.parent) / "plots"
    folder = prepare_folder(out)
    print(f"Drawing {counted(len(runs), 'run')}", file=sys.stderr, flush=True)

    from commbench.render.plots.figures import write_figures

    try:
        return write_figures(runs, folder, image, _note)
    except OSError as error:
        raise UsageError(f"Cannot write {error.filename or folder}: {error.strerror}.") from None


def _listed(results: Results) -> list[Run | PathLike]:
    from commbench.spec.results import Run

    # A DataFrame is iterable too, but would pass its column names off as paths.
    several = isinstance(results, Iterable) and not hasattr(results, "columns")
    items: list[Any] = list(results) if several and not isinstance(results, str) else [results]  # type: ignore[arg-type]
    for item in items:
        if not isinstance(item, Run | str | os.PathLike):
            raise UsageError(
                f"Expected a run, a path or a list of them, not {type(item).__name__}."
            )
    return items


def _note(text: str) -> None:
    print(*note_lines(text), sep="\n", file=sys.stderr)


def note_troubles(runs: Iterable[Run]) -> None:
    from commbench.render.wording import run_troubles

    for one in runs:
        for trouble in run_troubles(one):
            _note(trouble)
