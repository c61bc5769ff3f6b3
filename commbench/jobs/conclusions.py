"""Says what limits a job's step. Findings, such as a straggler, are in `diagnosis`."""

from collections.abc import Iterator

import numpy as np

from commbench.analysis.summary import NEGLIGIBLE_SHARE
from commbench.jobs.buckets import best_cap, cap_in_use
from commbench.jobs.rank_rows import rank_rows
from commbench.jobs.record import Job
from commbench.jobs.straggler import straggler_of
from commbench.text.numbers import format_bytes, format_seconds, percent
from commbench.text.wording import counted
from commbench.tuning.caps import cap_setting
from commbench.tuning.verdict import NOTABLE_GAIN

# Shares of a step that are worth a sentence.
NOTABLE_SHARE, HOST_BOUND_SHARE = 0.1, 0.3


def step_sentences(job: Job) -> Iterator[str]:
    """Of the rank with the median exposed time."""
    rows = rank_rows(job)
    row = sorted(rows, key=lambda one: one.exposed_s)[len(rows) // 2]
    step = format_seconds(row.time_s)
    if not row.comm_s:
        yield f"A step takes {step}, and the trace shows no communication."
    elif row.comm_s < NEGLIGIBLE_SHARE * row.time_s:
        yield f"Communication is negligible: {format_seconds(row.comm_s)} in a step of {step}."
    else:
        on_rank = f" on rank {row.rank}, the median" if len(rows) > 1 else ""
        yield (
            f"Exposed communication is {percent(row.exposed_share)} of the step{on_rank} "
            f"({format_seconds(row.exposed_s)} of {step}); compute runs during "
            f"{percent(row.timeline_overlap)} of the communication."
        )
        if row.wait_s is not None and row.wait_s > NOTABLE_SHARE * row.comm_s:
            transfers = format_seconds(float(np.median([r.comm_s - r.wait_s for r in rows])))
            yield f"Without waiting for other ranks, the transfers take {transfers} per step."
            if row.wait_s > NOTABLE_SHARE * row.time_s and not straggler_of(job):
                advice = "Trace more steps to find a straggler."
                yield "No rank is consistently the last." if row.steps > 1 else advice
    if row.loader_s > NOTABLE_SHARE * row.time_s and not row.late_s:
        yield f"Waiting for the data loader is {percent(row.loader_s / row.time_s)} of the step."
    host_s = row.idle_s - row.loader_s
    if not job.world.on_cpu and host_s > HOST_BOUND_SHARE * row.time_s:
        yield (
            f"The GPU runs no kernel for {percent(host_s / row.time_s)} of the step, while it "
            "waits for the host or for memory copies."
        )


def bucket_sentences(job: Job) -> Iterator[str]:
    if not (own := cap_in_use(job)):
        return
    sizes, (_, gain) = own.bucket_bytes, best_cap(job)
    span = " to ".join(dict.fromkeys(map(format_bytes, (min(sizes), max(sizes)))))
    setting = cap_setting(own.cap, sum(sizes))
    yield f"DDP sends {counted(len(sizes), 'bucket')} of {span}, as with {setting}."
    if straggler_of(job):
        yield "Fix the straggler before changing them."
    elif gain < NOTABLE_GAIN:
        yield f"No other size is predicted to save more than {percent(gain)}."
