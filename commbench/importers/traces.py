"""The importer of PyTorch profiler traces."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime

from commbench.core.units import GIB
from commbench.importers.importer import Content, FreshResult, Importer, Reading
from commbench.importers.logged import Hints
from commbench.jobs.traces.comm_kernels import GIVEN
from commbench.jobs.traces.events import looks_like_trace
from commbench.jobs.traces.job import jobs_of
from commbench.jobs.traces.joining import joined_traces
from commbench.jobs.traces.rank_trace import RankTrace, read_trace

DatedTrace = tuple[RankTrace, datetime]


def _read(content: Content, hints: Hints) -> Reading[DatedTrace]:
    traces = read_trace(content.take_utf8(), content.path, content.file, hints.comm_kernels)
    return Reading([(trace, content.written_at) for trace in traces])


def _join(
    traces: Sequence[DatedTrace], hints: Hints, note: Callable[[str], None]
) -> Iterator[FreshResult]:
    dates, given = dict(traces), hints.comm_kernels
    if (
        given
        and dates
        and not any(one.evidence == GIVEN for trace in dates for one in trace.comm_kernels)
    ):
        note(f"--comm-kernels: no further kernel matches {given.pattern!r}.")
    for by_rank in joined_traces(dates, note):
        for job in jobs_of(by_rank, written_at := dates[by_rank[min(by_rank)]], hints.ranks):
            yield FreshResult(job, frozenset(job.source_files or ()), written_at)


TRACES = Importer("trace", 4 * GIB, looks_like_trace, _read, _join)
