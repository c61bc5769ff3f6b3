"""What the host's events around a launch say about the call."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from commbench.core.world import MAX_RANKS
from commbench.jobs.record import (
    ANY_PEER,
    DDP,
    ELEMENT_BYTES,
    FSDP1,
    FSDP2,
    SENDRECV,
    UNKNOWN,
    Role,
    TracedGroup,
)
from commbench.jobs.traces.comm_kernels import COMM_OPERATOR
from commbench.jobs.traces.events import Distributed, Event, listed_ranks
from commbench.jobs.traces.known_kernels import operation_in
from commbench.jobs.traces.tensors import MAX_ELEMENTS, dtype_of, input_tensors

# Fields of a `Call`.
Fields = dict[str, Any]
RECORD, OF_PROFILE = "record_param_comms", "commbench::call "
# In a job with DDP, that is DDP's reducer.
GRADIENT_HOOK = "a gradient's hook"
# A library, the role of its calls, and a pattern for annotations, for operators, and for the
# modules that `profile` saw on the stack. The first that matches counts.
_LIBRARIES: tuple[tuple[str, Role | None, str], ...] = (
    ("pipelining", "pp", r"pipelining\.schedules|pipeline_parallel\.p2p|runtime\.pipe\.p2p"),
    (FSDP2, "fsdp", r"^FSDP::|fsdp\._fully_shard|_composable\.fsdp"),
    (FSDP1, "fsdp", r"^FullyShardedDataParallel\._|distributed\.fsdp"),
    ("DeepSpeed", "fsdp", r"deepspeed\.runtime\.zero\.(?:stage3|partition)"),
    ("DeepSpeed", "dp", r"deepspeed\.runtime\.(?:zero|engine|bf16)"),
    ("Megatron", "tp", r"ParallelRegion|^LinearWithGradAcc|^_VocabParallel"),
    ("DTensor", "tp", r"distributed\.tensor\.parallel"),
    ("an inference server", "tp", r"^(?:vllm|sglang|sgl_kernel)::\w*all_?reduce"),
    ("ZeroRedundancyOptimizer", "dp", "zero_redundancy"),
    (DDP, "dp", r"nn\.parallel\.distributed|ddp_comm_hooks"),
    ("DTensor", None, r"distributed\._?tensor\."),
    (GRADIENT_HOOK, "dp", r"evaluate_function: .*AccumulateGrad$"),
)
_ANY_ROLE = "|".join(pattern for *_, pattern in _LIBRARIES)
TELLING = re.compile(
    rf"(?i:{COMM_OPERATOR.pattern.removeprefix('(?i)')})|^c10d::|^{RECORD}|^{OF_PROFILE}|{_ANY_ROLE}"
)
_MODULE = re.compile(r"^FSDP::\w+ \((.+)\)")
_SHARDED = ("allgather", "gather", "scatter")


class Origins:
    def __init__(self, distributed: Distributed, rank: int) -> None:
        self._groups, self._size, self._rank = distributed.groups, distributed.world_size, rank
        self._known: dict[tuple[object, ...], TracedGroup] = {}

    def fields(self, stack: Sequence[Event]) -> Fields:
        """`stack` has the innermost event first. The more exact sources come last here."""
        found: Fields = {}
        for event in stack:
            if COMM_OPERATOR.match(event.name) or event.name.startswith(("gloo:", "c10d::")):
                found = _merged(self._of_operator(event), found)
        # Gloo may run another collective than the one that was called.
        for event in (one for one in stack if one.name.startswith("c10d::")):
            found["operation"] = operation_in(event.name)
        for event in (one for one in stack if one.name.startswith(OF_PROFILE)):
            found = _merged(found, self._of_profile(event))
        for event in (one for one in reversed(stack) if one.args.collective):
            found = _merged(found, self._of_arguments(event))
        modules = (one[1] for event in stack if (one := _MODULE.match(event.name)))
        library, role = next(filter(None, (_library_in(one.name) for one in stack)), (None, None))
        found |= {"module": next(modules, None), "library": library, "role": role}
        return self._with_peer(found)

    def _of_operator(self, event: Event) -> Fields:
        """An operator has the shapes of its inputs, if shapes were recorded."""
        operation = operation_in(event.name.partition(":")[2])
        found: Fields = {"operation": operation} if operation != UNKNOWN else {}
        scalars = _scalars(event)
        if operation == SENDRECV:
            # NCCL's annotation reads "nccl:send 0->1". The operator has the peer as an argument.
            named = re.search(r"(?:->|<-)([0-9]{1,6})$", event.name)
            peer = named[1] if named else scalars.get(2, "")
            return found | _direction(event.name, peer) | _size_of(event, operation)
        if event.name == "c10d::alltoall_base_":
            splits = map(_numbers, (scalars.get(3, ""), scalars.get(4, "")))
            found |= zip(("received_splits", "sent_splits"), splits, strict=True)
        # These have their outputs among their arguments.
        return found if event.name.startswith("c10d::") else found | _size_of(event, operation)

    def _of_profile(self, event: Event) -> Fields:
        given = dict(parse_qsl(event.name.removeprefix(OF_PROFILE)))
        operation = operation_in(given.get("op", ""))
        dtype = "float8" if given.get("dtype", "").startswith("float8") else given.get("dtype")
        found: Fields = {
            "operation": operation,
            "group": self._group(given.get("group")),
            "call_site": given.get("site"),
            "sent_splits": _numbers(given.get("sent", "")),
            "received_splits": _numbers(given.get("received", "")),
        }
        if dtype in ELEMENT_BYTES and (count := _numbers(given.get("elements", ""))):
            found |= {"dtype": dtype, "elements": count[0], "is_shard": operation in _SHARDED}
        is_send = operation == SENDRECV
        return found | (_direction(given["op"], given.get("peer", "")) if is_send else {})

    def _of_arguments(self, event: Event) -> Fields:
        """NCCL's kernels and `record_param_comms` describe their call."""
        args = event.args
        if (operation := operation_in(args.collective or "")) == UNKNOWN:
            return {}
        sent = args.in_elements or 0
        elements = sent if operation == "alltoall" else max(sent, args.out_elements or 0)
        size = args.group_size if 0 < (args.group_size or 0) <= MAX_RANKS else None
        name = None if args.group_name is None else str(args.group_name)
        tensors = input_tensors(event)
        found: Fields = {
            "operation": operation,
            "dtype": dtype_of(args.dtype) or (tensors[0].dtype if tensors else None),
            "elements": elements if 0 <= elements < MAX_ELEMENTS else None,
            "is_shard": False,
            "group": self._group(name, size, str(args.group_ranks), args.group_description),
            "sequence": args.sequence if 0 <= (args.sequence or 0) < 2**62 else None,
        }
        for key in ("sent_splits", "received_splits"):
            # The profiler shortens a long list.
            splits = _numbers(str(getattr(args, key)))
            found[key] = splits if len(splits) == size else ()
        if operation == SENDRECV:
            peer = args.destination if args.source is None else args.source
            is_rank = peer is not None and 0 <= peer < MAX_RANKS
            found |= _direction(args.collective or "", "") | {"peer": peer if is_rank else None}
        return found

    def _group(
        self, name: str | None, size: int | None = None, ranks: str = "", text: str | None = None
    ) -> TracedGroup:
        if (key := (name, size, ranks)) not in self._known:
            listed = self._groups.get(name or "", TracedGroup())
            members = listed.members or (listed_ranks(ranks, size) if size else ())
            # A listed group with no ranks has all of them.
            size = size or listed.size or (self._size if listed.name else None)
            self._known[key] = TracedGroup(name, size, members, listed.description or text)
        return self._known[key]

    def _with_peer(self, found: Fields) -> Fields:
        """Turns a peer's place in its group into its rank."""
        key, place, peer = (found.pop(name, None) for name in ("direction", "place", "peer"))
        if not key:
            return found
        group = found.get("group") or self.only_group
        members = group.members or range(self._size or 0 if group.size == self._size else 0)
        if peer is None and place is not None and place < len(members):
            peer = members[place]
        elif peer is None and len(members) == 2 and self._rank in members:
            peer = sum(members) - self._rank
        return found | {key: (ANY_PEER if peer is None else peer,)}

    @cached_property
    def only_group(self) -> TracedGroup:
        """Of a call that names none. It is known if all of the rank's groups have equal ranks."""
        everyone = tuple(range(self._size or 0))
        shared = {one.members or everyone for one in self._groups.values() if one.size != 1}
        members = shared.pop() if len(shared) == 1 else ()
        return TracedGroup(None, len(members) or None, members)


def batched(parts: Sequence[Fields]) -> Fields:
    """One kernel runs all the calls that were issued together."""
    first = parts[0]
    if len({one.get("operation") for one in parts}) > 1:
        return {}
    sizes = [(one.get("elements") or 0, ELEMENT_BYTES.get(one.get("dtype", ""))) for one in parts]
    found = {key: tuple(_joined(parts, key)) for key in ("sends_to", "receives_from")}
    if not all(count and width for count, width in sizes):
        return first | found | {"elements": None}
    total_bytes = sum(count * (width or 0) for count, width in sizes)
    return first | found | {"elements": total_bytes // ELEMENT_BYTES[first["dtype"]]}


def _joined(parts: Sequence[Fields], key: str) -> Iterator[int]:
    return (peer for one in parts for peer in one.get(key, ()))


def _merged(rough: Fields, exact: Fields) -> Fields:
    return rough | {key: value for key, value in exact.items() if value not in (None, ())}


@lru_cache(maxsize=2**14)
def _library_in(name: str) -> tuple[str, Role | None] | None:
    found = ((library, role) for library, role, pattern in _LIBRARIES if re.search(pattern, name))
    return next(found, None)


def _direction(name: str, place: str) -> Fields:
    key = "sends_to" if "send" in name else "receives_from"
    return {"direction": key, "place": next(iter(_numbers(place)), None)}


def _size_of(event: Event, operation: str) -> Fields:
    """Some operators take an output of their input's size too."""
    tensors = input_tensors(event)
    tensors = tensors[:1] if "::" in event.name else tensors
    if len({tensor.dtype for tensor in tensors}) != 1 or "sparse" in event.name:
        return {}
    elements = sum(one.elements for one in tensors)
    is_shard = operation in ("allgather", "gather")
    return {"dtype": tensors[0].dtype, "elements": elements, "is_shard": is_shard}


def _scalars(event: Event) -> Mapping[int, str]:
    try:
        return dict(enumerate(msgspec.json.decode(event.args.scalars, type=list[str])))
    except msgspec.ValidationError:
        return {}


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"(?<![-0-9])[0-9]{1,14}(?![0-9])", text)))
