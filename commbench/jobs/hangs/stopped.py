"""Ranks that failed, or stopped where they waited for no other."""

from collections.abc import Sequence

from commbench.core.grouping import group_by
from commbench.jobs.hangs.cause import HangCause, cause_of, is_consequence, only_waited
from commbench.jobs.hangs.phrases import (
    agreeing,
    at_site,
    call_name,
    in_step,
    meeting_name,
    ranks_on_hosts,
    waiting_for,
)
from commbench.jobs.hangs.record import DEFAULT_GROUP, RankState, Snapshot
from commbench.jobs.hangs.waits import Meeting, meetings
from commbench.text.wording import rank_list

MOST_PLACES = 3
_GLOO_LACKS_MESSAGES = "Gloo's dumps do not show a rank that waits in a send or a receive."
_ITS_OUTPUT = "Read its own output, and its host's kernel log for a lack of memory or an Xid error."


def failed_first(snapshot: Snapshot) -> HangCause | None:
    """A rank that died left no time, and a launcher kills the others after an exception."""
    crashed = [one for one in snapshot.states if one.status == "crashed"]
    failed = [one for one in crashed if not is_consequence(one.error)]
    if not (failed := failed or [one for one in snapshot.states if one.status == "died"]):
        return None
    first = min(failed, key=lambda one: one.failed_at or 0)
    alike = [one for one in failed if _kind_of_error(one) == _kind_of_error(first)]
    ranks, step = [one.rank for one in alike], in_step(alike) or in_step(snapshot.states)
    is_first = len(ranks) < len(snapshot.states) and first.status == "crashed"
    verb = "died" if first.status == "died" else "failed first" if is_first else "failed"
    error = f": {first.error.rstrip('.')}" if first.error else ""
    return cause_of(
        "stuck-rank",
        ranks,
        f"{ranks_on_hosts(snapshot, ranks)} {verb}{step}{at_site(first.site)}{error}.",
        waiting_for(snapshot, ranks),
        remedy=_ITS_OUTPUT
        if first.status == "died" and not first.stack
        else "Start with that error.",
    )


def _kind_of_error(state: RankState) -> tuple[object, ...]:
    return (state.error or "").partition(":")[0], state.site


def stopped_on_host(snapshot: Snapshot) -> HangCause | None:
    awaited = {rank for one in meetings(snapshot) if one.is_pending for rank in one.absent}
    stuck = [one for one in snapshot.states if one.rank in awaited and not only_waited(one)]
    # A launcher terminates the other ranks wherever they are.
    if not (stuck := [one for one in stuck if one.status != "terminated"] or stuck):
        return None
    places = list(group_by(stuck, lambda one: (one.status, one.step, one.site)).values())
    sentences = [_stopped(snapshot, alike) for alike in places[:MOST_PLACES]]
    if rest := [one.rank for alike in places[MOST_PLACES:] for one in alike]:
        sentences.append(f"{ranks_on_hosts(snapshot, rest)} stopped elsewhere.")
    ranks = [one.rank for one in stuck]
    sentences.append(waiting_for(snapshot, ranks, told=sentences[0]))
    if snapshot.evidence == "dumps" and snapshot.world.backend == "gloo":
        sentences.append(_GLOO_LACKS_MESSAGES)
    unseen = {rank for one in meetings(snapshot) if one.is_pending for rank in one.unseen}
    if snapshot.evidence == "dumps" and unseen:
        sentences.append(f"There is no dump of {rank_list(unseen)}, which may be at fault too.")
    return cause_of("stuck-rank", ranks, *sentences, remedy=_remedy(snapshot, stuck[0]))


def _stopped(snapshot: Snapshot, alike: Sequence[RankState]) -> str:
    ranks, first = [one.rank for one in alike], alike[0]
    who, step = ranks_on_hosts(snapshot, ranks), in_step(alike)
    if first.status == "silent":
        cause = first.error or "holding Python's GIL, suspended, or dead"
        verb, subject = agreeing(ranks, "does", "do"), agreeing(ranks, "It is", "They are")
        return f"{who} stopped{step}, and {verb} not answer. {subject} {cause}."
    if first.status == "terminated":
        return f"{who} {agreeing(ranks, 'was', 'were')} terminated{step}{at_site(first.site)}."
    if first.stack:
        return f"{who} stopped{step}{at_site(first.site)}."
    missed = (one for one in meetings(snapshot) if one.is_pending and first.rank in one.absent)
    meeting = max(missed, key=lambda one: len(one.waiting))
    verb = "entered" if meeting.call.peer is None else "made the call that matches"
    if not first.has_all_groups:
        return f"{who} never {verb} {meeting_name(meeting)}."
    has = agreeing(ranks, "has", "have")
    return f"{who} never {verb} {meeting_name(meeting)}, and {has} no call pending."


def _remedy(snapshot: Snapshot, state: RankState) -> str:
    if state.status == "silent":
        return "py-spy dump --native --pid PID shows where a process is without its help."
    if state.stack:
        return (
            "If that work only takes long, as a checkpoint can, give init_process_group a longer "
            "timeout."
        )
    return (
        "Look at what such a rank did last, such as loading data or saving a checkpoint. If it "
        "happens again, commbench profile --keep-running shows the stack."
    )


def stopped_on_device(snapshot: Snapshot) -> HangCause | None:
    """Its host has launched the call, but its GPU lags behind the others'."""
    found = {rank: one for one in meetings(snapshot) for rank in _lagging(one)}
    if not found or snapshot.world.backend == "gloo" or snapshot.evidence == "log":
        return None
    rank, meeting = min(found.items(), key=lambda item: item[0])
    others = meeting.finished or meeting.waiting - found.keys()
    verb = "finished" if meeting.finished else "started"
    return cause_of(
        "stuck-rank",
        found,
        f"{ranks_on_hosts(snapshot, found)} stopped on the GPU. Rank {rank} has launched "
        f"{meeting_name(meeting)} but has not {verb} it, although {rank_list(others)} "
        f"{agreeing(others, 'has', 'have')}.",
        waiting_for(snapshot, found),
        remedy="Look for a CUDA error in the output, and for Xid errors and links that went down "
        "in the host's kernel log.",
    )


def _lagging(meeting: Meeting) -> set[int]:
    if meeting.absent or meeting.queued or meeting.call.sequence is None:
        return set()
    started = {rank for rank, call in meeting.calls.items() if call.has_started}
    ahead = meeting.finished or started
    behind = meeting.waiting - ahead
    # If few have finished, the rest may be waiting for data that was lost on the way.
    return behind if len(behind) <= len(ahead) or (started and not meeting.finished) else set()


def behind_after_gloos_timeout(snapshot: Snapshot) -> HangCause | None:
    """Gloo records a call that timed out as finished, but it cannot finish without every rank."""
    is_of_gloo = snapshot.evidence == "dumps" and snapshot.world.backend == "gloo"
    has_one_group = {call.group for one in snapshot.states for call in one.calls[-1:]} == {
        DEFAULT_GROUP
    }
    if not (is_of_gloo and has_one_group) or any(one.pending for one in snapshot.states):
        return None
    last = {state.rank: state.calls[-1] for state in snapshot.states if state.calls}
    by_number = group_by(last, lambda rank: last[rank].sequence or 0)
    if len(by_number) != 2 or max(by_number) - min(by_number) != 1:
        return None
    behind, ahead = by_number[min(by_number)], by_number[max(by_number)]
    group = next(one for one in snapshot.groups if one.name == DEFAULT_GROUP)
    return cause_of(
        "stuck-rank",
        behind,
        f"{ranks_on_hosts(snapshot, behind)} never entered {call_name(last[ahead[0]], group)}, "
        f"which was the last call of {rank_list(ahead)}.",
        _GLOO_LACKS_MESSAGES,
        remedy=_remedy(snapshot, snapshot.state_of[behind[0]]),
    )


def waits_on_unseen(snapshot: Snapshot) -> list[Meeting]:
    """The calls that only ranks without a record can be holding up."""
    return [one for one in meetings(snapshot) if one.waiting and one.unseen and not one.awaited]


def left_no_record(snapshot: Snapshot) -> HangCause | None:
    """A rank that waits writes a dump and logs its timeout. Of several, some may wait."""
    found = waits_on_unseen(snapshot)
    common = set.intersection(*(one.unseen for one in found)) if found else set()
    if snapshot.evidence == "live" or len(common) != 1:
        return None
    # A log may be only a part, or of one host. It must show that it covers the rank.
    (rank,) = common
    is_covered = snapshot.world.world_size or any(one.rank == rank for one in snapshot.ranks)
    has_waited = (state := snapshot.state_of.get(rank)) and only_waited(state)
    # The missing rank may be waiting in the call that should have been made.
    if all(call.is_unusual for call in min(found, key=lambda one: len(one.calls)).calls.values()):
        return None
    if not any(one.group for one in found):
        # The log does not say in which group they wait.
        is_covered = snapshot.world.world_size and not state
    if snapshot.evidence == "log" and (has_waited or not is_covered):
        return None
    lack = "left no readable dump" if snapshot.evidence == "dumps" else "logged no timeout"
    return cause_of(
        "stuck-rank",
        common,
        f"{ranks_on_hosts(snapshot, common)} {lack}, so it probably died or was stuck outside of "
        "any call.",
        waiting_for(snapshot, common),
        remedy=f"Check that no file of that rank was left out. {_ITS_OUTPUT}",
    )
