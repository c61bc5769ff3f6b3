"""Where each rank's steps go, in sums for each step."""

import numpy as np

from commbench.core.caching import derived
from commbench.core.results import Floats
from commbench.jobs.intervals import covered_s, union
from commbench.jobs.record import COMPUTE, COPY, GARBAGE, LOADER, QUEUED, SENDRECV, Job, RankRecord
from commbench.jobs.waiting import CallSpans, call_spans, pipelines, splits

# A step is an outlier if it takes this many times as long as the median step.
OUTLIER_RATIO = 1.4
# A smaller overhead, as a fraction of a step, cannot be told from the noise of a few steps.
LEAST_OVERHEAD_SHARE = 0.03


@derived
def step_times(job: Job) -> dict[str, Floats]:
    """Seconds by the name of a figure, with a row for each rank and a column for each step.

    A figure that the job cannot show is missing.
    """
    if job.totals:
        return job.totals.step_times
    by_rank = [_times(job, record, call_spans(job)[rank]) for rank, record in job.records.items()]
    found = {name: np.array([one[name][: job.steps] for one in by_rank]) for name in by_rank[0]}
    is_known = {
        **dict.fromkeys(("wait_s", "delay_s"), bool(splits(job))),
        "bubble_s": bool(pipelines(job)),
        **dict.fromkeys(("queued_s", "copy_s"), not job.world.on_cpu),
        "host_comm_s": found["host_comm_s"].any(),
    }
    return {name: times_s for name, times_s in found.items() if is_known.get(name, True)}


def _times(job: Job, record: RankRecord, spans: CallSpans) -> dict[str, Floats]:
    windows, work = record.windows, record.work
    on_host = np.array([job.is_on_host(call) for call in record.calls], dtype=bool)
    transfers = union(spans.transfer[~on_host])
    comm = union(transfers, spans.wait[~on_host])
    # Each moment counts once, for the first of these that covers it.
    layers = {
        "compute_s": work[COMPUTE],
        "exposed_s": comm,
        "bubble_s": spans.bubble[~on_host],
        "copy_s": work[COPY],
        "queued_s": work[QUEUED],
        "garbage_s": work[GARBAGE],
        "loader_s": work[LOADER],
        "host_comm_s": np.column_stack([spans.bubble[:, 0], spans.transfer[:, 1]])[on_host],
    }
    times, covered, before_s = {"time_s": record.steps_s}, union(), np.zeros(len(windows))
    for name, layer in layers.items():
        after_s = covered_s(covered := union(covered, layer), windows)
        times[name], before_s = _rounded(after_s - before_s), after_s
    times["comm_s"] = np.maximum(_rounded(covered_s(comm, windows)), times["exposed_s"])
    times["wait_s"] = _rounded(times["comm_s"] - covered_s(transfers, windows))
    return times | {"delay_s": _delays_s(record, spans)}


def _rounded(times_s: Floats) -> Floats:
    """Differences of long sums are not exactly zero."""
    return np.where(times_s < 1e-11, 0.0, times_s)


def _delays_s(record: RankRecord, spans: CallSpans) -> Floats:
    """One long wait can hide behind compute and still delay the step; short ones add up."""
    windows, compute = record.windows, record.work[COMPUTE]
    waits = np.column_stack([spans.bubble[:, 0], spans.wait[:, 1]])
    longest_s = np.zeros(len(windows))
    for call, wait_s in zip(record.calls, np.diff(spans.wait)[:, 0].tolist(), strict=True):
        if call.operation != SENDRECV:
            longest_s[call.step] = max(longest_s[call.step], wait_s)
    exposed_s = covered_s(union(waits, compute), windows) - covered_s(compute, windows)
    return np.asarray(np.maximum(longest_s, exposed_s))


@derived
def outlier_steps(job: Job) -> list[int]:
    """Their indices. Two steps cannot show which is the typical one."""
    steps_s = np.median(step_times(job)["time_s"], axis=0)
    is_outlier = steps_s > OUTLIER_RATIO * np.median(steps_s)
    return np.flatnonzero(is_outlier).tolist() if job.steps > 2 else []


@derived
def typical_times(job: Job) -> dict[str, Floats]:
    """`step_times` without the outliers."""
    return {name: np.delete(one, outlier_steps(job), 1) for name, one in step_times(job).items()}


def own_step_s(job: Job) -> float | None:
    """A step's time before `profile` started the profiler."""
    times_s = list(filter(None, job.untraced_s))
    return float(np.median(times_s)) if times_s else None


@derived
def overhead_s(job: Job) -> float:
    """What the profiler adds to a step. It counts only if every traced step is slower."""
    if len(times_s := sorted(filter(None, job.untraced_s))) < 3:
        return 0.0
    traced_s = np.median(typical_times(job)["time_s"], axis=0)
    # One of the untraced steps can still be warming up.
    is_clear = traced_s.min() > times_s[-2]
    added_s = float(traced_s.mean()) - (own_step_s(job) or 0.0)
    return added_s if is_clear and added_s > LEAST_OVERHEAD_SHARE * traced_s.mean() else 0.0


def step_numbers(job: Job) -> list[int]:
    """As the user knows them. A result of format 8 has none, so they count from 1."""
    steps = next(iter(job.records.values())).steps if job.records else ()
    return [step.number for step in steps[: job.steps]] or list(range(1, job.steps + 1))
