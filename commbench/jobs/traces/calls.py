"""Finds one rank's calls of collectives: what each was, and when it ran."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import replace

from commbench.core.grouping import group_by
from commbench.core.world import MAX_RANKS
from commbench.jobs.record import UNKNOWN, Call, TracedGroup
from commbench.jobs.traces.events import Arguments, Event
from commbench.jobs.traces.rank_events import RankEvents
from commbench.jobs.traces.steps import Steps
from commbench.jobs.traces.tensors import MAX_ELEMENTS, dtype_of, input_tensors

# The first that occurs in a name counts. Kernels' own names are not reliable.
_OPERATIONS = {
    "barrier": "barrier",
    "allreduce": "allreduce",
    "allgather": "allgather",
    "reducescatter": "reduce-scatter",
    "alltoall": "alltoall",
    "broadcast": "broadcast",
    **{name: name for name in ("reduce", "gather", "scatter")},
    **dict.fromkeys(("send", "recv"), "sendrecv"),
}


def calls_of(events: RankEvents, steps: Steps, groups: Mapping[str, TracedGroup]) -> list[Call]:
    """In the order of their starts."""
    calls = [*_of_gloo(events, steps), *_of_kernels(events, steps, groups)]
    return sorted(calls, key=lambda call: call.start_s)


def _of_gloo(events: RankEvents, steps: Steps) -> Iterator[Call]:
    annotations = events.named("gloo:")
    for event, (start_s, end_s) in zip(
        annotations, events.spans(annotations).tolist(), strict=True
    ):
        yield _annotated(Call(start_s, end_s, start_s, steps.index_at(start_s)), event)


def _of_kernels(
    events: RankEvents, steps: Steps, groups: Mapping[str, TracedGroup]
) -> Iterator[Call]:
    by_thread = group_by(events.named("nccl:"), lambda event: event.tid)
    kernels = events.comm_kernels
    for kernel, (start_s, end_s) in zip(kernels, events.spans(kernels).tolist(), strict=True):
        launch = events.launch_of(kernel)
        launch_s = events.seconds(launch) if launch else None if events.has_launches else start_s
        call = Call(
            start_s, end_s, launch_s, None if launch_s is None else steps.index_at(launch_s)
        )
        if kernel.args.collective:
            yield _described(call, kernel.args, groups)
        elif launch and (annotation := _enclosing(by_thread.get(launch.tid, []), launch)):
            yield _annotated(call, annotation)
        else:
            yield call


def _enclosing(annotations: list[Event], launch: Event) -> Event | None:
    index = bisect_right(annotations, launch.ts, key=lambda event: event.ts) - 1
    last = annotations[index] if index >= 0 else None
    return last if last and launch.ts <= last.ts + last.dur else None


def _operation(name: str) -> str:
    plain = name.lower().replace("_", "")
    return next((found for part, found in _OPERATIONS.items() if part in plain), UNKNOWN)


def _annotated(call: Call, annotation: Event) -> Call:
    """An annotation has the shapes of the inputs, if shapes were recorded."""
    operation, tensors = _operation(annotation.name), input_tensors(annotation)
    call = replace(call, operation=operation, is_shard=operation in ("allgather", "gather"))
    if len({tensor.dtype for tensor in tensors}) != 1:
        return call
    return replace(call, dtype=tensors[0].dtype, elements=sum(one.elements for one in tensors))


def _described(call: Call, args: Arguments, groups: Mapping[str, TracedGroup]) -> Call:
    operation, sent = _operation(args.collective or ""), args.in_elements or 0
    elements = sent if operation == "alltoall" else max(sent, args.out_elements or 0)
    name = None if args.group_name is None else str(args.group_name)
    size = args.group_size if 0 < (args.group_size or 0) <= MAX_RANKS else None
    listed = groups.get(name or "", TracedGroup())
    members = listed.members or _members(str(args.group_ranks), size)
    return replace(
        call,
        operation=operation,
        dtype=dtype_of(args.dtype),
        elements=elements if 0 <= elements < MAX_ELEMENTS else None,
        group=TracedGroup(name, size, members, listed.description or args.group_description),
    )


def _members(text: str, size: int | None) -> tuple[int, ...]:
    """The profiler shortens a long list to [0, 8, 16, ..., 1016]."""
    ranks = list(map(int, re.findall("[0-9]{1,6}", text)))
    if "..." in text and len(ranks) > 2 and ranks[1] > ranks[0]:
        ranks = list(range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0]))
    return tuple(ranks) if len(ranks) == size else ()
