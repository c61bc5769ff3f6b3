"""Matches the ranks' calls: those of one collective, and each send with its receive."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from statistics import mean

from commbench.core.caching import derived
from commbench.core.collectives import COLLECTIVES
from commbench.core.grouping import group_by
from commbench.jobs.record import ANY_PEER, SENDRECV, Call, Job, TracedGroup

# No rank can finish these before all have started them.
END_TOGETHER = ("allreduce", "allgather", "reduce-scatter", "barrier")
ROOTED = tuple(name for name, one in COLLECTIVES.items() if one.rooted)


@dataclass(frozen=True)
class CallGroup:
    # None and empty where the trace does not say.
    size: int | None
    members: Sequence[int]


@dataclass(frozen=True, eq=False)
class Instance:
    """One collective, with the call of each rank that was traced."""

    group: CallGroup
    calls: dict[int, Call]

    @property
    def first(self) -> Call:
        return next(iter(self.calls.values()))

    @property
    def size_bytes(self) -> int | None:
        """The ranks of an all-to-all can send different amounts."""
        calls = self.calls.values() if self.first.operation == "alltoall" else [self.first]
        sizes = [call.size_bytes(self.group.size) for call in calls]
        return None if None in sizes else round(mean(size or 0 for size in sizes))


@dataclass(frozen=True)
class Message:
    sender: int
    send: Call
    receiver: int
    receive: Call


@derived
def has_subgroups(job: Job) -> bool:
    """A group of one rank communicates with no other."""
    return any(1 < (one.size or 0) < job.world.world_size for one in job.groups)


def _group_of(group: TracedGroup, job: Job) -> CallGroup:
    world_size = job.world.world_size
    size = group.size or (None if has_subgroups(job) else world_size)
    return CallGroup(size, range(size) if size == world_size else group.members)


@derived
def instances(job: Job) -> list[Instance]:
    """The nth call of one kind in a step is the same collective on all ranks of its group.

    Every call is in exactly one instance. A send or a receive has one of its own.
    """
    alike: dict[tuple[int, int | None, str | None, Hashable], dict[int, list[Call]]] = defaultdict(
        dict
    )
    # A group can have thousands of members, which are slow to hash for each call.
    numbers: dict[CallGroup, int] = {}
    by_identity: dict[int, int] = {}
    for rank, record in job.records.items():
        for call in (one for one in record.calls if one.step < job.steps):
            if id(call.group) not in by_identity:
                group = _group_of(call.group, job)
                by_identity[id(call.group)] = numbers.setdefault(group, len(numbers))
            number = by_identity[id(call.group)]
            own = rank if call.operation == SENDRECV else None
            alike[number, own, call.group.name, _kind(call)].setdefault(rank, []).append(call)
    found, known = [], list(numbers)
    for (number, *_), by_rank in alike.items():
        group = known[number]
        if group.members and len(set(map(len, by_rank.values()))) == 1:
            rows = zip(*map(_in_launch_order, by_rank.values()), strict=True)
            found += [Instance(group, dict(zip(by_rank, row, strict=True))) for row in rows]
        else:
            found += [Instance(group, {r: call}) for r, own in by_rank.items() for call in own]
    return found


def _kind(call: Call) -> tuple[Hashable, ...]:
    if call.sequence is not None and call.operation != SENDRECV:
        return call.operation, call.sequence
    size = None if call.operation == "alltoall" else call.elements
    kernel = call.kernel if call.elements is None else call.kernel is None
    return call.operation, call.step, call.dtype, size, kernel


def _in_launch_order(calls: Sequence[Call]) -> list[Call]:
    return sorted(calls, key=attrgetter("launch_s"))


@derived
def messages(job: Job) -> list[Message]:
    """Between two ranks, the nth send of a step is the nth receive."""
    sends, receives = defaultdict(list), defaultdict(list)
    for rank, record in job.records.items():
        for call in _in_launch_order([one for one in record.calls if one.step < job.steps]):
            for peer in call.sends_to:
                sends[rank, peer, call.step, call.group.name].append(call)
            for peer in call.receives_from:
                receives[peer, rank, call.step, call.group.name].append(call)
    return [
        Message(key[0], send, key[1], receive)
        for key, own in sends.items()
        if len(own) == len(receives[key])
        for send, receive in zip(own, receives[key], strict=True)
    ]


def messages_by_time(job: Job, offsets_s: Mapping[int, float], error_s: float) -> list[Message]:
    """Where a trace names no peer, a receive's send is the only one that ends with it."""
    ends = [
        (call.end_s - offsets_s[rank], rank, call)
        for rank in offsets_s
        for call in job.records[rank].calls
        if call.kernel and call.step < job.steps and ANY_PEER in call.sends_to + call.receives_from
    ]
    found = []
    for own in group_by(ends, lambda one: one[2].group.name).values():
        own.sort(key=lambda one: one[0])
        for index, (end_s, rank, call) in enumerate(own):
            near = [
                Message(sender, send, rank, call)
                for other_s, sender, send in own[max(index - 4, 0) : index + 5]
                if sender != rank and send.sends_to and abs(other_s - end_s) < error_s
            ]
            found += near if 0 < len(near) <= len(call.receives_from) else []
    return found
