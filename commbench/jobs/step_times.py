"""Where each rank's steps go: in sums for each step, and as the timeline of a typical one."""

import numpy as np

from commbench.core.caching import derived
from commbench.core.results import Floats, Span
from commbench.jobs.intervals import as_intervals, covered_s, union
from commbench.jobs.record import COMPUTE, LOADER, Job, RankRecord
from commbench.jobs.waiting import match_calls, waits_and_transfers

# The spans of a timeline, besides the kinds of work.
TRANSFER, WAIT = "communication", "waiting"
# A timeline does not show gaps in work that are shorter than this fraction of a step.
RESOLUTION = 1 / 2000


@derived
def step_times(job: Job) -> dict[str, Floats]:
    """Seconds by the name of a figure, with a row for each rank and a column for each step."""
    if job.totals:
        return job.totals.step_times
    by_rank = list(map(_busy_times, job.records.values()))
    if any(one.waits_s for one in match_calls(job).instances):
        for times, (rank, record) in zip(by_rank, job.records.items(), strict=True):
            times |= _waiting_times(record, times["comm_s"], *waits_and_transfers(job)[rank])
    return {name: np.array([one[name][: job.steps] for one in by_rank]) for name in by_rank[0]}


def _busy_times(record: RankRecord) -> dict[str, Floats]:
    compute, loading = record.work[COMPUTE], record.work[LOADER]
    comm = union(as_intervals((call.start_s, call.end_s) for call in record.calls))
    compute_s, comm_s, busy_s, with_loader_s = (
        covered_s(merged, record.windows)
        for merged in (compute, comm, union(compute, comm), union(compute, comm, loading))
    )
    return {
        "time_s": record.steps_s,
        "compute_s": compute_s,
        "comm_s": comm_s,
        "exposed_s": np.clip(busy_s - compute_s, 0, comm_s),
        "loader_s": np.maximum(with_loader_s - busy_s, 0),
    }


def _waiting_times(
    record: RankRecord, comm_s: Floats, waits: Floats, transfers: Floats
) -> dict[str, Floats]:
    windows, compute = record.windows, record.work[COMPUTE]
    longest_s = np.zeros(len(windows))
    steps = np.searchsorted(windows[1:, 0], waits[:, 0], "right")
    np.maximum.at(longest_s, steps, np.diff(waits)[:, 0])
    exposed_s = covered_s(union(waits, compute), windows) - covered_s(compute, windows)
    return {
        "wait_s": np.maximum(comm_s - covered_s(union(transfers), windows), 0),
        # One long wait can hide behind compute and still delay the step; short ones add up.
        "delay_s": np.maximum(longest_s, exposed_s),
    }


def timelines(job: Job) -> tuple[tuple[Span, ...], ...]:
    """The median step of each rank, on one clock as far as the ranks' offsets are known."""
    if job.totals:
        return job.totals.timelines
    step = int(np.argsort(step_times(job)["time_s"][0])[(job.steps - 1) // 2])
    offsets_s, found = match_calls(job).offsets_s, []
    starts_s = {rank: record.steps[step].start_s for rank, record in job.records.items()}
    origin_s = min(starts_s[rank] - offset_s for rank, offset_s in offsets_s.items())
    for rank, record in job.records.items():
        gap_s = RESOLUTION * float(np.median(record.steps_s))
        lanes = {kind: union(spans, gap_s=gap_s) for kind, spans in record.work.items()}
        lanes[WAIT], lanes[TRANSFER] = map(union, waits_and_transfers(job)[rank])
        shift_s = origin_s + offsets_s[rank] if rank in offsets_s else starts_s[rank]
        spans = (
            Span(step, name, start_s, end_s)
            for name, merged in lanes.items()
            for start_s, end_s in (merged.clip(*record.windows[step]) - shift_s).tolist()
            if end_s > start_s
        )
        found.append(tuple(spans))
    return tuple(found)
