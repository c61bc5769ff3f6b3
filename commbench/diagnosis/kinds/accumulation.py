"""Gradient accumulation that synchronizes in every microbatch, under DDP or FSDP."""

from commbench.diagnosis.kind import Change, Changes, Kind
from commbench.jobs.record import DDP, FSDP1, FSDP2, Call, Job
from commbench.jobs.selection import Selection, select
from commbench.jobs.simulation.model import Edit

ACCUMULATION_SYNCS = Kind(
    "accumulation-syncs",
    "Gradient accumulation that synchronizes every microbatch",
    71,
    "If those are microbatches, run all but the last under no_sync().",
    fault=False,
)
_NO_SYNC = "with contextlib.nullcontext() if is_last else model.no_sync():"


def _early_reductions(job: Job, library: str) -> Selection:
    """Those that the last backward pass before the optimizer repeats."""

    def is_reduction(call: Call) -> bool:
        return call.library == library and call.operation in ("allreduce", "reduce-scatter")

    def gradients(call: Call) -> tuple[object, ...]:
        return call.operation, call.elements, call.module

    last = select(job, lambda call: is_reduction(call) and not call.passes_after)
    repeated = set(map(gradients, last.calls))
    return select(
        job,
        lambda call: (
            is_reduction(call)
            and call.phase == "backward"
            and call.passes_after
            and gradients(call) in repeated
        ),
    )


def _evidence(name: str, passes: int) -> str:
    return f"{name} reduces the gradients in each of {passes} backward passes per optimizer step."


@ACCUMULATION_SYNCS.in_jobs
def _under_ddp(job: Job) -> Changes:
    if job.totals and job.ddp and job.ddp.synced_passes > 1:
        yield Change(_evidence(DDP, job.ddp.synced_passes), code=_NO_SYNC, changes_numerics=True)
    if early := _early_reductions(job, DDP):
        evidence = _evidence(DDP, 1 + max(call.passes_after for call in early.calls))
        yield Change(evidence, Edit(dropped=early.calls), code=_NO_SYNC, changes_numerics=True)


@ACCUMULATION_SYNCS.in_jobs
def _under_fsdp(job: Job) -> Changes:
    for library in FSDP1, FSDP2:
        if not (early := _early_reductions(job, library)):
            continue
        passes = 1 + max(call.passes_after for call in early.calls)
        dropped, memory_bytes = list(early.calls), early.size_bytes // (passes - 1)
        remedy, code = None, _NO_SYNC
        if library == FSDP2:
            # Without resharding after the backward pass, the next forward pass gathers nothing.
            gathers = select(
                job,
                lambda call: (
                    call.passes_before
                    and (call.library, call.operation, call.phase)
                    == (FSDP2, "allgather", "forward")
                ),
            )
            dropped += gathers.calls
            memory_bytes += gathers.size_bytes // (passes - 1)
            remedy = "Reduce and reshard only in the last microbatch."
            code = "model.set_requires_gradient_sync(last); model.set_reshard_after_backward(last)"
        yield Change(
            _evidence("FSDP", passes),
            Edit(dropped=dropped),
            remedy=remedy,
            code=code,
            memory_bytes=memory_bytes,
            changes_numerics=True,
        )
