"""One step of each rank as bars, on one clock as far as the ranks' offsets are known."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from commbench.core.errors import UsageError
from commbench.jobs.clocks import clock_offsets_s
from commbench.jobs.intervals import union
from commbench.jobs.record import Job
from commbench.jobs.role_rows import role_name
from commbench.jobs.roles import call_roles
from commbench.jobs.step_times import step_numbers, step_times
from commbench.jobs.waiting import call_spans

# The kinds of bar, besides the kinds of work.
TRANSFER, WAIT, BUBBLE = "communication", "waiting", "bubble"
# A timeline does not show gaps in work that are shorter than this fraction of a step.
RESOLUTION = 1 / 2000
MEDIAN, SLOWEST = "median", "slowest"


@dataclass(frozen=True)
class Bar:
    kind: str
    start_s: float
    end_s: float
    # Of a call.
    role: str = ""
    operation: str = ""


def step_index(job: Job, which: str) -> int:
    """`which` is MEDIAN, SLOWEST or a step's number. A result of format 8 has only the first."""
    order = np.argsort(np.median(step_times(job)["time_s"], axis=0))
    if which in (MEDIAN, SLOWEST) or job.totals:
        return int(order[-1 if which == SLOWEST and not job.totals else (job.steps - 1) // 2])
    if int(which) not in (numbers := step_numbers(job)):
        raise UsageError(
            f"--step: {job.name} has steps {numbers[0]} to {numbers[-1]}, not {which}."
        )
    return numbers.index(int(which))


def timelines(job: Job, step: int, ranks: Sequence[int]) -> list[list[Bar]]:
    if job.totals:
        stored = dict(zip((info.rank for info in job.ranks), job.totals.timelines, strict=True))
        return [[Bar(one.name, one.start_s, one.end_s) for one in stored[rank]] for rank in ranks]
    offsets_s = clock_offsets_s(job)
    starts_s = {rank: record.steps[step].start_s for rank, record in job.records.items()}
    origin_s = min(starts_s[rank] - offset_s for rank, offset_s in offsets_s.items())
    shifts_s = starts_s | {rank: origin_s + offset_s for rank, offset_s in offsets_s.items()}
    return [list(_bars(job, rank, step, shifts_s[rank])) for rank in ranks]


def _bars(job: Job, rank: int, step: int, shift_s: float) -> Iterator[Bar]:
    record, spans, roles = job.records[rank], call_spans(job)[rank], call_roles(job)
    window, gap_s = record.windows[step], RESOLUTION * record.steps_s[step]
    for kind, own in record.work.items():
        for start_s, end_s in (union(own, gap_s=gap_s).clip(*window) - shift_s).tolist():
            if end_s > start_s:
                yield Bar(kind, start_s, end_s)
    for kind, own in (BUBBLE, spans.bubble), (WAIT, spans.wait), (TRANSFER, spans.transfer):
        clipped = (own.clip(*window) - shift_s).tolist()
        for call, (start_s, end_s) in zip(record.calls, clipped, strict=True):
            if end_s > start_s:
                role = role_name(roles[call], job.is_on_host(call))
                yield Bar(kind, start_s, end_s, role, call.operation)
