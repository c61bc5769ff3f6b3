"""Settings of DDP that make a job slower than it need be."""

from commbench.diagnosis.kind import Change, Changes, Kind
from commbench.jobs.buckets import best_cap, cap_in_use
from commbench.jobs.record import DDP, Job
from commbench.jobs.selection import select
from commbench.jobs.simulation.model import Edit
from commbench.text.numbers import format_bytes
from commbench.text.wording import counted
from commbench.tuning.caps import cap_setting

BUCKET_SIZE = Kind(
    "bucket-size",
    "Bucket sizes",
    81,
    "commbench tune -- COMMAND measures it inside the job.",
    fault=False,
)
FIND_UNUSED = Kind(
    "find-unused",
    "find_unused_parameters",
    82,
    "Turn it off if every step uses all parameters, as the traced ones did.",
    fault=False,
)
BUFFER_BROADCAST = Kind(
    "buffer-broadcast",
    "DDP's broadcast of buffers",
    83,
    "Turn that off if the buffers are constant. BatchNorm's statistics are not.",
    fault=False,
)


@BUCKET_SIZE.in_jobs
def _bucket_size(job: Job) -> Changes:
    if own := cap_in_use(job):
        best, _ = best_cap(job)
        setting = cap_setting(best.cap, sum(best.bucket_bytes))
        evidence = (
            f"DDP sends {counted(len(own.bucket_bytes), 'bucket')} of up to "
            f"{format_bytes(max(own.bucket_bytes))}. {len(best.bucket_bytes)} would overlap better "
            f"with the backward pass, as with {setting}."
        )
        yield Change(evidence, saving_s=own.step_s - best.step_s)


@FIND_UNUSED.in_jobs
def _nothing_unused(job: Job) -> Changes:
    """The setting makes DDP all-reduce an int32 for each parameter."""
    maps = select(
        job, lambda one: (one.library, one.operation, one.dtype) == (DDP, "allreduce", "int32")
    )
    if maps and job.ddp and all(one.elements == job.ddp.gradient_count for one in maps.calls):
        evidence = "DDP searches for unused parameters in every step, and there are none."
        code = "DistributedDataParallel(model, find_unused_parameters=False)"
        yield Change(evidence, Edit(dropped=maps.calls), code=code)


@BUFFER_BROADCAST.in_jobs
def _buffers(job: Job) -> Changes:
    if found := select(job, lambda one: (one.library, one.operation) == (DDP, "broadcast")):
        size = f"{format_bytes(found.size_bytes)} of " if found.size_bytes else ""
        code = "DistributedDataParallel(model, broadcast_buffers=False)"
        yield Change(
            f"DDP broadcasts {size}buffers in every step.", Edit(dropped=found.calls), code=code
        )
