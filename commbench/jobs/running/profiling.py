"""The profile command: traces the job, and then reads its traces as `import` does."""

import gzip
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from itertools import chain
from pathlib import Path

from commbench.core.errors import InputError, RunError
from commbench.core.results import SourceFile, new_id
from commbench.host.parallel import read_in_parallel
from commbench.jobs.hook.commbench_hook.step_log import FILE_NAME
from commbench.jobs.parquet import file_name, write_job
from commbench.jobs.record import Job
from commbench.jobs.running.supervisor import JobRequest, Supervisor, supervised
from commbench.jobs.traces.job import job_of
from commbench.jobs.traces.joining import joined_traces
from commbench.jobs.traces.rank_trace import RankTrace, read_trace
from commbench.text.wording import counted, note, printable, rank_list

_TRACES = "rank-*.json.gz"


def profile(request: JobRequest) -> Job | None:
    """None if another commbench, which sees the same folder, reports for the job.

    Of several launches, it returns the last.
    """
    launches = request.options["launches"] or 1
    series = new_id(datetime.now(UTC)) if launches > 1 else None
    for launch in range(1, launches + 1):
        if series:
            print(f"Launch {launch} of {launches}", file=sys.stderr)
        job = _launch(request, series)
    return job


def _launch(request: JobRequest, series: str | None) -> Job | None:
    job = None
    try:
        with supervised(request, keeps_traces=True) as supervisor:
            supervisor.follow({})
            if not request.options["keep_running"]:
                supervisor.stop()
                supervisor.check_steps_line_up()
            if job := _saved_job(request, supervisor, series):
                request.show(job)
    finally:
        if job and job.path and (later_s := _later_steps_s(supervisor.trace_folder)):
            with saving(job.path, f" again, with {counted(len(later_s), 'later step')}"):
                job = write_job(replace(job, later_s=later_s), job.path, replaces=True)
            request.show(job)
    return job


def _later_steps_s(folder: Path) -> tuple[float, ...]:
    """A job that was killed may have left half a line."""
    with suppress(OSError, ValueError):
        *lines, _ = (path := folder / FILE_NAME).read_text().split("\n")
        path.unlink()
        return tuple(map(float, lines))
    return ()


def _saved_job(request: JobRequest, supervisor: Supervisor, series: str | None) -> Job | None:
    folder = supervisor.trace_folder
    ranks = [int(path.name.partition(".")[0][5:]) for path in folder.glob(_TRACES)]
    if min(ranks, default=supervisor.ranks[0]) not in supervisor.ranks:
        return None
    job = replace(
        traced_job(folder, request.options["comm_kernels"]),
        label=request.options["label"],
        series=series,
    )
    if not job.has_all_ranks:
        note(
            f"{folder} has the traces of {rank_list(ranks)} only. Copy every host's into one "
            "folder, and give that to commbench import."
        )
        return job
    with saving(path := request.out / file_name(job), f", and the traces in {folder}"):
        return write_job(job, path)


def traced_job(folder: Path, comm_kernels: re.Pattern[str] | None = None) -> Job:
    paths = sorted(folder.glob(_TRACES))
    traces = chain.from_iterable(read_in_parallel(partial(_read, comm_kernels), paths))
    return job_of(next(joined_traces(traces, note)), datetime.now(UTC))


def _read(comm_kernels: re.Pattern[str] | None, path: Path) -> list[RankTrace]:
    try:
        data = gzip.decompress(path.read_bytes())
        return read_trace(data, path, SourceFile.of(data), comm_kernels)
    except (InputError, OSError, EOFError, zlib.error) as error:
        raise RunError(f"Cannot read the job's trace {path}: {error}.") from None


@contextmanager
def saving(path: Path, more: str = "") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}.") from None
    print(printable(f"Saved {path}{more}"), file=sys.stderr)
