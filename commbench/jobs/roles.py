"""Which kind of parallelism each call serves, as far as the evidence says."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from commbench.core.caching import derived
from commbench.core.grouping import group_by
from commbench.jobs.intervals import covered_s
from commbench.jobs.record import COMPUTE, SENDRECV, Call, Job, RankRecord, Role

# For the descriptions of DeviceMesh and Megatron. The first that matches counts.
_DESCRIPTIONS: dict[Role, str] = {
    "fsdp": r"fsdp|hsdp|shard",
    "dp": r"data_parallel|\be?dp\b|\bddp\b|replicate",
    "pp": r"pipeline|\bpp\b",
    "cp": r"context|\bcp\b|ulysses|\bring\b",
    "ep": r"expert_(?:model_)?parallel|\bep\b",
    "tp": r"tensor_(?:model_)?parallel|\be?tp\b",
}
# Smaller calls carry losses and statistics, whatever the group is for.
LEAST_ELEMENTS = 2**14
# A pipeline stage computes for this fraction of a step between its first send and receive.
STAGE_SHARE = 0.01


@derived
def call_roles(job: Job) -> dict[Call, Role | None]:
    calls = [(call, record) for record in job.records.values() for call in record.calls]
    found: dict[Call, Role | None] = {}
    for own in group_by(calls, lambda two: (two[0].group.name, two[0].group.size)).values():
        described = described_role(own[0][0].group.description or "")
        collectives = [call for call, _ in own if call.operation != SENDRECV]
        usual = _usual_role(collectives)
        # DeviceMesh's "dp" is often FSDP's.
        role = usual if described == "dp" and usual == "fsdp" else described
        found |= {call: role or _collective_role(call, usual) for call in collectives}
        if sends := [two for two in own if two[0].operation == SENDRECV]:
            role = described or ("pp" if _is_pipeline(sends) else None)
            found |= {call: role for call, _ in sends}
    return found


def described_role(description: str) -> Role | None:
    """A group for several kinds at once, such as TENSOR_AND_DATA_PARALLEL_GROUP, has none."""
    texts = description.lower(), description.lower().replace("_", " ")
    matching = (
        role for role, pattern in _DESCRIPTIONS.items() if any(re.search(pattern, t) for t in texts)
    )
    return None if "_and_" in texts[0] else next(matching, None)


def _collective_role(call: Call, usual: Role | None) -> Role | None:
    if call.role or call.operation == "alltoall":
        return call.role
    return None if usual == "ep" else usual


def _usual_role(calls: Sequence[Call]) -> Role | None:
    """Of a group's calls that show none themselves. The default group can serve several."""
    stated = {call.role for call in calls} - {None, "ep"}
    large = [one for one in calls if not one.role and (one.elements or 0) >= LEAST_ELEMENTS]
    by_pattern = _role_by_pattern(large) if large else None
    if len(roles := (stated | {by_pattern}) - {None}) == 1:
        return roles.pop()
    return by_pattern


def _role_by_pattern(calls: Sequence[Call]) -> Role | None:
    counts = Counter((call.phase, call.operation) for call in calls)

    def has(phase: str | None, *operations: str) -> bool:
        return any(counts[phase, one] for one in operations)  # type: ignore[index]

    reductions = "allreduce", "reduce-scatter"
    if has("forward", *reductions):
        return "tp" if has("backward", *reductions, "allgather") else None
    if has("forward", "allgather"):
        return "fsdp" if has("backward", "reduce-scatter") else None
    is_training = has("backward", *reductions) or has("optimizer", *reductions)
    return "dp" if is_training else None


def _is_pipeline(sends: Sequence[tuple[Call, RankRecord]]) -> bool:
    """In a ring, as in context parallelism, every rank sends and receives at the same time."""
    if any(call.role == "pp" for call, _ in sends):
        return True
    for record, own in group_by(sends, lambda two: two[1]).items():
        first = [call for call, _ in own if call.step == own[0][0].step]
        send_s = min((call.start_s for call in first if call.sends_to), default=None)
        receive_s = min((call.start_s for call in first if call.receives_from), default=None)
        if send_s is None or receive_s is None:
            continue
        between = np.sort([[send_s, receive_s]])
        if covered_s(record.work[COMPUTE], between)[0] > STAGE_SHARE * record.steps_s.mean():
            return True
    return False
