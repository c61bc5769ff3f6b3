"""Matches the ranks' calls, to find for whom each pending call waits."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from commbench.core.caching import derived
from commbench.jobs.hangs.record import DEFAULT_GROUP, RankState, RecentCall, Snapshot
from commbench.jobs.record import TracedGroup


@dataclass(frozen=True, eq=False)
class Meeting:
    """A collective, or a send and its receive, and how far each of its ranks has come."""

    group: TracedGroup | None
    # As far as they are recorded.
    calls: dict[int, RecentCall]
    # The ranks for which it is the oldest pending call, and those that have an older one.
    waiting: set[int] = field(default_factory=set)
    queued: set[int] = field(default_factory=set)
    finished: set[int] = field(default_factory=set)
    # They have not made the call.
    absent: set[int] = field(default_factory=set)
    # Nothing is known of their part in it.
    unseen: set[int] = field(default_factory=set)
    # False if its group may have further ranks.
    has_all_members: bool = True

    @property
    def call(self) -> RecentCall:
        """Preferably that of a rank that waits in it."""
        return self.calls[min(self.calls.keys() & self.waiting or self.calls)]

    @property
    def awaited(self) -> set[int]:
        return self.absent | self.queued

    @property
    def is_pending(self) -> bool:
        return bool(self.waiting or self.queued)


@derived
def meetings(snapshot: Snapshot) -> Sequence[Meeting]:
    """Those of each group are in order."""
    return [*_collectives(snapshot), *_messages(snapshot), *_unrecorded_waits(snapshot)]


def _everyone(snapshot: Snapshot) -> Collection[int]:
    return range(snapshot.world.world_size or max(snapshot.state_of, default=-1) + 1)


def _collectives(snapshot: Snapshot) -> Iterator[Meeting]:
    by_group: dict[str | None, dict[int, dict[int, RecentCall]]] = defaultdict(dict)
    for state in snapshot.states:
        for call in state.calls:
            if call.sequence is not None:
                by_group[call.group].setdefault(state.rank, {})[call.sequence] = call
    for group in snapshot.groups:
        by_rank = by_group[group.name]
        is_everyone = group.name == DEFAULT_GROUP and not group.members
        is_sized = bool(group.size or (is_everyone and snapshot.world.world_size))
        members = {*by_rank, *(_everyone(snapshot) if is_everyone else group.members)}
        by_sequence: dict[int, dict[int, RecentCall]] = defaultdict(dict)
        for rank, own in by_rank.items():
            for sequence, call in own.items():
                by_sequence[sequence][rank] = call
        for sequence, calls in sorted(by_sequence.items()):
            meeting = Meeting(group, calls, has_all_members=is_sized)
            for rank in members if any(call.is_pending for call in calls.values()) else ():
                _place(meeting, snapshot.state_of.get(rank), by_rank.get(rank, {}), sequence).add(
                    rank
                )
            yield meeting


def _place(
    meeting: Meeting, state: RankState | None, own: dict[int, RecentCall], sequence: int
) -> set[int]:
    """`own` has some of the rank's calls in the group, and always the last."""
    if state is None or not (own or state.has_all_groups):
        return meeting.unseen
    if call := own.get(sequence):
        if not call.is_pending:
            return meeting.finished
        return meeting.waiting if call is state.pending[0] else meeting.queued
    if max(own, default=-1) < sequence:
        return meeting.absent
    is_behind = any(call.is_pending for number, call in own.items() if number < sequence)
    return meeting.queued if is_behind else meeting.finished


def _messages(snapshot: Snapshot) -> Iterator[Meeting]:
    groups = {group.name: group for group in snapshot.groups}
    for state in snapshot.states:
        for call in (one for one in state.pending if one.sequence is None and one.group):
            meeting = Meeting(
                groups[call.group], {state.rank: call}, has_all_members=call.peer is not None
            )
            (meeting.waiting if _is_due(state, call) else meeting.queued).add(state.rank)
            if call.peer is not None:
                _peers_place(meeting, state.rank, snapshot.state_of.get(call.peer)).add(call.peer)
            yield meeting


def _is_due(state: RankState, message: RecentCall) -> bool:
    """Sends and receives that follow each other may have been issued together."""
    before = state.pending[: state.pending.index(message)]
    return all(call.sequence is None for call in before)


def _peers_place(meeting: Meeting, rank: int, peer: RankState | None) -> set[int]:
    if peer is None or not peer.has_all_groups:
        return meeting.unseen
    own = meeting.calls[rank]
    for call in peer.pending:
        if (call.group, call.peer) == (own.group, rank) and call.operation != own.operation:
            return meeting.waiting if _is_due(peer, call) else meeting.queued
    return meeting.absent


def _unrecorded_waits(snapshot: Snapshot) -> Iterator[Meeting]:
    """Such as init_process_group. Any rank that is not in the same may be the reason."""
    by_operation: dict[str, dict[int, RecentCall]] = defaultdict(dict)
    for state in snapshot.states:
        for call in (one for one in state.pending if one.group is None):
            by_operation[call.operation][state.rank] = call
    for calls in by_operation.values():
        others = set(_everyone(snapshot)) - calls.keys()
        absent = others & {one.rank for one in snapshot.states if one.has_all_groups}
        yield Meeting(None, calls, waiting=set(calls), absent=absent, unseen=others - absent)
