"""Turns the timeouts in a log into the ranks' calls, and the groups that they imply."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from commbench.core.grouping import group_by
from commbench.importers.job_files import Timeout
from commbench.jobs.hangs.flight_recorder import EQUAL_SIZES
from commbench.jobs.hangs.record import DEFAULT_GROUP, RECEIVE, SEND, RankState, RecentCall
from commbench.jobs.record import UNKNOWN, TracedGroup
from commbench.jobs.traces.known_kernels import operation_in

# These count sends and receives, whose numbers differ between ranks.
_UNNUMBERED = {"SEND": SEND, "RECV": RECEIVE, "COALESCED": UNKNOWN}


def watchdog_states(
    timeouts: Sequence[Timeout], seen: Collection[int], size: int, known: Mapping[str, TracedGroup]
) -> tuple[list[RankState], dict[str, TracedGroup]]:
    """`seen` has the ranks that printed anything, and `known` the groups that dumps list."""
    places = Counter(
        (group, place) for group, place, _ in {(t.group, t.place, t.rank) for t in timeouts}
    )
    shared = {group for (group, _), count in places.items() if count > 1}
    dumped = group_by(known, lambda name: name.partition("@")[0])

    def name_of(one: Timeout) -> str:
        """Only ranks that are certainly in one group get the same name."""
        for name in dumped.get(one.group or "?", ()):
            if one.rank in (known[name].members or [one.rank]):
                return name
        if one.rank == one.place or (one.is_shared_name and one.group not in shared):
            return one.group or f"@call {one.sequence}"
        return f"{one.group or ''}@rank {one.rank}"

    names = dict(zip(timeouts, map(name_of, timeouts), strict=True))
    groups = {
        name: _group(name, own, max(seen), size)
        for name, own in group_by(timeouts, names.__getitem__).items()
    }
    states = []
    for rank, own in group_by(timeouts, lambda one: one.rank).items():
        # The counters that come with another rank's timeout add nothing to its own.
        ordered = sorted(own, key=lambda one: one.sequence is None)
        calls: dict[object, RecentCall] = {}
        for call in (call for one in ordered for call in _calls(one, names[one])):
            calls.setdefault((call.group, call.sequence), call)
        states.append(RankState(rank, calls=tuple(calls.values()), has_all_groups=False))
    return states, groups | dict(known)


def _group(name: str, own: Sequence[Timeout], last_seen: int, size: int) -> TracedGroup:
    """If a rank has its own number in a group, all lower ranks are members too."""
    last = max((one.rank for one in own if one.rank == one.place), default=-1)
    if name == DEFAULT_GROUP or last + 1 == size > 0:
        return TracedGroup(
            name, size or None, tuple(range(size or last_seen + 1)), own[0].description
        )
    members = tuple(sorted({*range(last), *(one.rank for one in own)}))
    return TracedGroup(name, None, members, own[0].description)


def _calls(one: Timeout, group: str) -> Iterator[RecentCall]:
    if one.operation in _UNNUMBERED:
        yield RecentCall(group, _UNNUMBERED[one.operation])
        return
    if one.sequence is not None:
        operation = operation_in(one.operation)
        is_equal = operation in EQUAL_SIZES and "COALESCED" not in one.operation
        yield RecentCall(
            group, operation, one.sequence, elements=one.elements if is_equal else None
        )
    if one.enqueued is not None and one.completed is not None and one.completed <= one.enqueued:
        completed = max(one.completed, 0)
        for sequence in dict.fromkeys([completed, min(completed + 1, one.enqueued), one.enqueued]):
            if sequence > (one.sequence or -1):
                yield RecentCall(group, sequence=sequence, is_pending=sequence > completed)
