"""Settings of FSDP that trade memory or precision for communication."""

from commbench.diagnosis.kind import Change, Changes, Kind
from commbench.jobs.record import FSDP1, FSDP2, Job
from commbench.jobs.selection import select
from commbench.jobs.simulation.model import Edit

RESHARDING = Kind(
    "resharding",
    "FSDP's resharding",
    84,
    "Keep the parameters from the forward pass.",
    fault=False,
)
REDUCE_PRECISION = Kind(
    "reduce-precision",
    "The type in which FSDP reduces gradients",
    85,
    "Reducing in bfloat16 halves the bytes.",
    fault=False,
)
_NO_RESHARDING = {
    FSDP1: "FSDP(..., sharding_strategy=ShardingStrategy.SHARD_GRAD_OP)",
    FSDP2: "fully_shard(..., reshard_after_forward=False)",
}
_BFLOAT16 = {
    FSDP1: "MixedPrecision(reduce_dtype=torch.bfloat16)",
    FSDP2: "MixedPrecisionPolicy(reduce_dtype=torch.bfloat16)",
}


@RESHARDING.in_jobs
def _second_gathers(job: Job) -> Changes:
    found = select(
        job,
        lambda one: (
            one.library in _NO_RESHARDING
            and (one.operation, one.phase) == ("allgather", "backward")
        ),
    )
    if found:
        passes = 1 + max(call.passes_after for call in found.calls)
        yield Change(
            "FSDP gathers each layer again in the backward pass.",
            Edit(dropped=found.calls),
            code=_NO_RESHARDING[str(found.calls[0].library)],
            memory_bytes=found.size_bytes // passes,
        )


@REDUCE_PRECISION.in_jobs
def _float32_reductions(job: Job) -> Changes:
    found = select(
        job,
        lambda one: (
            one.library in _BFLOAT16
            and one.operation != "allgather"
            and (one.dtype, one.phase) == ("float32", "backward")
        ),
    )
    if found:
        yield Change(
            "FSDP reduces the gradients in float32.",
            Edit(transfers=dict.fromkeys(found.calls, 0.5)),
            code=_BFLOAT16[str(found.calls[0].library)],
            changes_numerics=True,
        )
