"""How the explanation of a hang names ranks, calls and places in the code."""

from collections.abc import Collection, Iterable, Sequence

from commbench.jobs.hangs.record import (
    DEFAULT_GROUP,
    RECEIVE,
    SEND,
    Frame,
    RankState,
    RecentCall,
    Snapshot,
)
from commbench.jobs.hangs.waits import Meeting, meetings
from commbench.jobs.record import UNKNOWN, TracedGroup
from commbench.jobs.roles import described_role
from commbench.text.wording import capitalized, counted, few, rank_list

_NAMES = {
    "allreduce": "all-reduce",
    "allgather": "all-gather",
    "alltoall": "all-to-all",
    UNKNOWN: "collective",
}
# How many of the calls that wait for the ranks at fault are named.
MOST_NAMED_CALLS = 2


def ranks_on_hosts(snapshot: Snapshot, ranks: Collection[int]) -> str:
    hosts = few(filter(None, map(snapshot.host_of.get, sorted(ranks))))
    return capitalized(rank_list(ranks)) + (hosts and f" on {hosts}")


def agreeing(ranks: Collection[int], singular: str, plural: str) -> str:
    return singular if len(ranks) == 1 else plural


def some_of(waits: Sequence[str], most: int) -> str:
    distinct = list(dict.fromkeys(waits))
    rest = (
        [f"others wait in {counted(left, 'more call')}"]
        if (left := len(distinct) - most) > 0
        else []
    )
    return capitalized("; ".join([*distinct[:most], *rest]))


def frame_name(frame: Frame) -> str:
    place = f"{frame.file}:{frame.line}"
    return place if frame.function == "<module>" else f"`{frame.function}` ({place})"


def at_site(frame: Frame | None) -> str:
    if frame is None:
        return ""
    return f", {'at' if frame.function == '<module>' else 'in'} {frame_name(frame)}"


def in_step(states: Iterable[RankState]) -> str:
    steps = [state.step for state in states if state.step is not None]
    if not steps:
        return ""
    return f" in step {min(steps)}" if min(steps) else " before the end of the first step"


def operation_name(operation: str) -> str:
    return _NAMES.get(operation, operation)


def with_article(operation: str) -> str:
    name = operation_name(operation)
    return name if "_" in name else f"{'an' if name[0] in 'aeiou' else 'a'} {name}"


def group_name(group: TracedGroup) -> str:
    if (name := str(group.name).partition("@")[0]) == DEFAULT_GROUP:
        return "the default group"
    if group.description not in (None, "undefined"):
        role = described_role(str(group.description))
        return f"the {role.upper()} group" if role else f"the group {group.description}"
    return f"process group {name}" if name else "a process group"


def call_name(call: RecentCall, group: TracedGroup | None) -> str:
    if call.operation in (SEND, RECEIVE):
        peer = f" {'to' if call.operation == SEND else 'from'} rank {call.peer}"
        return f"a {call.operation}{'' if call.peer is None else peer}"
    if group is None or call.sequence is None:
        return with_article(call.operation)
    return f"{operation_name(call.operation)} {call.sequence} of {group_name(group)}"


def meeting_name(meeting: Meeting) -> str:
    named = (call for call in meeting.calls.values() if call.operation != UNKNOWN)
    call = meeting.call if meeting.call.operation != UNKNOWN else next(named, meeting.call)
    return call_name(call, meeting.group)


def waiting_for(snapshot: Snapshot, culprits: Collection[int], told: str = "") -> str:
    """Who waits for those ranks, directly or not. `told` is the sentence before."""
    found = [one for one in meetings(snapshot) if (one.awaited | one.unseen) & set(culprits)]
    direct = [(one, one.waiting - set(culprits)) for one in found if one.waiting - set(culprits)]
    if not direct:
        return ""
    direct.sort(key=lambda two: -len(two[1]))
    whom, waiting = agreeing(culprits, "it", "them"), set(culprits)
    clauses = []
    for meeting, ranks in direct[:MOST_NAMED_CALLS]:
        if ranks := ranks - waiting:
            verb = agreeing(ranks, "waits", "wait")
            where = "there" if meeting_name(meeting) in told else f"in {meeting_name(meeting)}"
            clauses.append(f"{rank_list(ranks)} {verb} for {whom} {where}")
            waiting |= ranks
    if rest := {state.rank for state in snapshot.states if state.pending} - waiting:
        how = "in other calls" if len(direct) > MOST_NAMED_CALLS else "for those in turn"
        clauses.append(f"{rank_list(rest)} {agreeing(rest, 'waits', 'wait')} {how}")
    *first, last = clauses
    return capitalized(", and ".join(filter(None, [", ".join(first), last]))) + "."
