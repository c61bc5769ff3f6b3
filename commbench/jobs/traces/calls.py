"""Finds one rank's calls of collectives: what each was, and when it ran."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from commbench.core.grouping import group_by
from commbench.core.results import Floats
from commbench.jobs.intervals import is_within
from commbench.jobs.record import DDP, SENDRECV, UNKNOWN, Call, CommKernel, Phase
from commbench.jobs.traces.events import Event
from commbench.jobs.traces.gpu_work import GpuWork
from commbench.jobs.traces.known_kernels import NCCL, known_kernel, operation_in
from commbench.jobs.traces.origins import (
    GRADIENT_HOOK,
    OF_PROFILE,
    RECORD,
    TELLING,
    Fields,
    Origins,
    batched,
)
from commbench.jobs.traces.phases import passes_around
from commbench.jobs.traces.rank_events import RankEvents, enclosing
from commbench.jobs.traces.steps import Steps
from commbench.jobs.traces.tensors import input_tensors

_OF_EXPERTS = re.compile("(?i)topk|moe|expert|grouped_?(?:ge)?mm")
# All that an imported trace shows of it.
_BUFFER_BROADCAST = "broadcast", "forward", None


def calls_of(
    events: RankEvents,
    comm: GpuWork,
    compute: GpuWork,
    kernels: Mapping[str, CommKernel],
    origins: Origins,
    steps: Steps,
    phases: Mapping[Phase, Floats],
) -> list[Call]:
    """Those that were launched in a step, in the order of their starts. `comm` has `kernels`."""
    telling = events.matching(TELLING)
    found = [*_of_gloo(events, telling, origins), *_of_kernels(comm, kernels, telling, origins)]
    launched_s = np.array([one["launch_s"] for one in found])
    ready_s = np.minimum(compute.finished_s(launched_s), [one["start_s"] for one in found])
    before, after = passes_around(events, launched_s, phases, steps)
    columns = {
        "step": steps.indices_at(launched_s),
        "ready_s": ready_s,
        "passes_before": before,
        "passes_after": after,
    }
    for name, values in columns.items():
        for one, value in zip(found, values.tolist(), strict=True):
            one[name] = value
    for phase, spans in phases.items():
        # A receive waits between the passes, so its phase would be arbitrary.
        for index in np.flatnonzero(is_within(launched_s, spans)):
            found[index]["phase"] = None if found[index]["operation"] == SENDRECV else phase
    has_ddp = bool(events.named("DistributedDataParallel.forward"))
    has_router = bool(events.matching(_OF_EXPERTS))
    defaults: Fields = {"group": origins.only_group}
    calls = (
        Call(**defaults | one | _corrected(one, has_ddp, has_router))
        for one in found
        if one["step"] >= 0
    )
    return sorted(calls, key=lambda call: call.start_s)


def _corrected(call: Fields, has_ddp: bool, has_router: bool) -> Fields:
    """A library's usual role does not fit all of its calls."""
    role, operation = call["role"], call["operation"]
    if operation == "alltoall":
        return {"role": "ep" if role == "ep" or (has_router and call.get("sent_splits")) else None}
    if role == "fsdp" and operation == "allreduce" and call.get("phase") == "backward":
        # HSDP reduces each shard across the replicas.
        return {"role": "dp"}
    is_of_buffers = (operation, call.get("phase"), call.get("call_site")) == _BUFFER_BROADCAST
    if has_ddp and (call["library"] == GRADIENT_HOOK or is_of_buffers):
        return {"library": DDP, "role": "dp"}
    if call["library"] == GRADIENT_HOOK:
        return {"library": None, "role": role if operation == "allreduce" else None}
    return {"role": None} if role == "pp" and operation != SENDRECV else {}


def _of_gloo(events: RankEvents, telling: Sequence[Event], origins: Origins) -> Iterator[Fields]:
    """Gloo's threads record a call some time after the operator that issued it."""
    if not (runs := events.named("gloo:")):
        return
    # The annotation of `profile` is inside the operator.
    issuers = events.named(OF_PROFILE) or events.named("c10d::")
    issuers = [one for one in issuers if "monitored" not in one.name]
    on_gpu = {
        id(one) for stack in enclosing(events.named(RECORD, "nccl:"), issuers) for one in stack
    }
    issuers = [one for one in issuers if not (events.kernels and id(one) in on_gpu)]
    stacks = dict(zip(map(id, issuers), enclosing(issuers, telling), strict=True))
    for own in group_by(_paired(runs, issuers), lambda two: id(two[1] or two[0])).values():
        (first, issuer), spans = own[0], events.spans(run for run, _ in own)
        found = {"operation": UNKNOWN} | origins.fields([first, *stacks.get(id(issuer), ())])
        times = {"start_s": float(spans[0, 0]), "end_s": float(spans[:, 1].max())}
        yield found | times | {"launch_s": events.seconds(issuer or first)}


def _paired(
    runs: Sequence[Event], issuers: Sequence[Event]
) -> Iterator[tuple[Event, Event | None]]:
    """Gloo starts calls in order. One that issues several runs gets those that no other claims."""
    later, waiting = deque(issuers), defaultdict[str, list[Event]](list)
    last: dict[str, Event] = {}
    for run in runs:
        while later and later[0].ts <= run.ts:
            waiting[_family(later[0].name)].append(later.popleft())
        own = waiting[family := _family(run.name)]
        if not own and "scatter" not in getattr(last.get(family), "name", ""):
            last.pop(family, None)
        elif own:
            # Two threads can start their calls in the other order, which sizes show.
            size = sum(one.elements for one in input_tensors(run))
            sized = (n for n, one in enumerate(own[:4]) if size and size in _sizes(one))
            last[family] = own.pop(-1 if "send" in family or "recv" in family else next(sized, 0))
        yield run, last.get(family)


def _family(name: str) -> str:
    """Gloo runs a reduce-scatter as all-reduces."""
    name = name.partition("&")[0]
    operation = operation_in(name.replace("reduce_scatter", "allreduce"))
    return ("send" if "send" in name else "recv") if operation == SENDRECV else operation


def _sizes(issuer: Event) -> list[int]:
    stated = issuer.name.partition("&elements=")[2].partition("&")[0]
    return [int(stated)] if stated.isdecimal() else [one.elements for one in input_tensors(issuer)]


def _of_kernels(
    gpu: GpuWork, kernels: Mapping[str, CommKernel], telling: Sequence[Event], origins: Origins
) -> Iterator[Fields]:
    stacks = enclosing(gpu.launches, telling)
    batches = _batches(gpu, stacks, telling)
    rows = zip(gpu.events, stacks, gpu.spans.tolist(), gpu.launched_s.tolist(), strict=True)
    for index, (kernel, stack, (start_s, end_s), launch_s) in enumerate(rows):
        found = origins.fields([kernel, *stack] if kernel.args.collective else stack)
        if found.get("operation", UNKNOWN) == UNKNOWN and index in batches:
            found |= batched([origins.fields(one) for one in batches[index]])
        known, name = known_kernel(kernel.name), kernels[kernel.name].name
        if found.get("operation", UNKNOWN) == UNKNOWN:
            # An NCCL kernel with this name can run any collective.
            operation = (known and known.operation) or operation_in(name)
            found["operation"] = UNKNOWN if known is NCCL and operation == SENDRECV else operation
        found["role"] = (known and known.role) or found["role"]
        yield found | {"start_s": start_s, "end_s": end_s, "launch_s": launch_s, "kernel": name}


def _batches(
    gpu: GpuWork, stacks: Sequence[Sequence[Event]], telling: Sequence[Event]
) -> dict[int, list[list[Event]]]:
    """By kernel, the stacks of the calls since the last launch that launched nothing themselves."""
    launching = {id(one) for stack in stacks for one in stack}
    records = [
        one
        for one in telling
        if one.name == RECORD
        and id(one) not in launching
        and operation_in(one.args.collective or "") not in (UNKNOWN, "barrier")
    ]
    if not records:
        return {}
    eager = ((n, one) for n, one in enumerate(gpu.launches) if one and "Graph" not in one.name)
    by_thread = group_by(sorted(eager, key=lambda two: two[1].ts), lambda two: two[1].tid)
    starts = {thread: np.array([one.ts for _, one in own]) for thread, own in by_thread.items()}
    found = defaultdict(list)
    for record, stack in zip(records, enclosing(records, telling), strict=True):
        own = by_thread.get(record.tid, [])
        if own and (place := int(np.searchsorted(starts[record.tid], record.ts))) < len(own):
            found[own[place][0]].append(stack)
    return found
