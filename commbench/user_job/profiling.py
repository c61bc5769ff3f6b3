"""The profile command: traces the job, and then reads its traces as `import` does."""

import sys
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from commbench.core.errors import RunError
from commbench.core.results import Run
from commbench.importers.log_text import LogError
from commbench.importers.sources import sources
from commbench.importers.traces.jobs import jobs_of
from commbench.importers.traces.rank_trace import read_trace
from commbench.importers.traces.runs import JobAnalysis, file_name
from commbench.store.parquet import write_run
from commbench.text.wording import note, printable, rank_list
from commbench.user_job.supervisor import JobRequest, Supervisor, supervised


def profile(request: JobRequest, show: Callable[[Run], None]) -> Run | None:
    """None if another commbench, which sees the same folder, reports for the job."""
    with supervised(request, keeps_traces=True) as supervisor:
        supervisor.follow({})
        if not request.options["keep_running"]:
            supervisor.stop()
        if run := _saved_run(request, supervisor):
            show(run)
        return run


def _saved_run(request: JobRequest, supervisor: Supervisor) -> Run | None:
    folder = supervisor.trace_folder
    ranks = [int(path.name.partition(".")[0][5:]) for path in folder.glob("rank-*.json.gz")]
    if min(ranks, default=supervisor.ranks[0]) not in supervisor.ranks:
        return None
    run = replace(analyze(folder).run(datetime.now(UTC)), label=request.options["label"])
    if run.stored_ranks:
        note(
            f"{folder} has the traces of {rank_list(ranks)} only. Copy every host's into one "
            "folder, and give that to commbench import."
        )
        return run
    return saved(run, request.out / file_name(run), f", and the traces in {folder}")


def analyze(folder: Path) -> JobAnalysis:
    def complain(problem: str) -> None:
        raise RunError(f"Cannot read the job's trace {problem}.")

    traces = []
    for source in sources([folder], complain):
        try:
            traces += read_trace(source.read(), source.path)
        except LogError as error:
            complain(f"{source.path}: {error}")
    return JobAnalysis(jobs_of(traces, None)[0])


def saved(run: Run, path: Path, more: str = "") -> Run:
    try:
        write_run(run := replace(run, path=path), path)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}.") from None
    print(printable(f"Saved {path}{more}"), file=sys.stderr)
    return run
