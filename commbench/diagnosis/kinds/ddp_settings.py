"""Settings of DDP that make a job slower than it need be."""

from commbench.diagnosis.kind import Findings, Kind
from commbench.jobs.buckets import best_cap, cap_in_use
from commbench.jobs.record import Job
from commbench.jobs.straggler import straggler_of
from commbench.text.numbers import percent
from commbench.tuning.caps import cap_setting
from commbench.tuning.verdict import NOTABLE_GAIN

ACCUMULATION_SYNCS = Kind(
    "accumulation-syncs",
    "Gradient accumulation without no_sync",
    71,
    "If that is gradient accumulation, run all passes but the last under no_sync().",
    fault=False,
)
BUCKET_SIZE = Kind(
    "bucket-size",
    "Bucket sizes",
    72,
    "commbench tune -- COMMAND measures it inside the job.",
    fault=False,
)


@ACCUMULATION_SYNCS.in_jobs
def _accumulation_syncs(job: Job) -> Findings:
    if job.ddp and (passes := job.ddp.synced_passes) > 1:
        message = f"DDP all-reduces the gradients {passes} times per step in {job.name}."
        yield ACCUMULATION_SYNCS.finding(message, job)


@BUCKET_SIZE.in_jobs
def _bucket_size(job: Job) -> Findings:
    if not cap_in_use(job) or straggler_of(job):
        return
    best, gain = best_cap(job)
    if gain >= NOTABLE_GAIN:
        setting = cap_setting(best.cap, sum(best.bucket_bytes))
        message = (
            f"In {job.name}, a step is predicted to take {percent(gain)} less time with {setting}."
        )
        yield BUCKET_SIZE.finding(message, job)
