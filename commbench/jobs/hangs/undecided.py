"""Hangs in which the evidence puts no rank at fault."""

from commbench.core.grouping import group_by
from commbench.jobs.hangs.cause import HangCause, cause_of
from commbench.jobs.hangs.phrases import agreeing, at_site, in_step, meeting_name, some_of
from commbench.jobs.hangs.record import Snapshot
from commbench.jobs.hangs.stopped import waits_on_unseen
from commbench.jobs.hangs.waits import Meeting, meetings
from commbench.text.wording import capitalized, few, rank_list

# What is lacking of a rank, and how to get it.
_LACKS = {
    "live": (
        "commbench cannot see {}",
        "Start commbench on every host, with an --out folder that all share.",
    ),
    "dumps": (
        "There is no dump of {}",
        "Import the dumps of all hosts together, with the job's log.",
    ),
    "log": (
        "The log shows no timeout of {}",
        "Import the whole log of all hosts, with the flight recorder's dumps from ~/.cache/torch/.",
    ),
}


def _waits(meeting: Meeting) -> str:
    verb = agreeing(meeting.waiting, "waits", "wait")
    return f"{rank_list(meeting.waiting)} {verb} in {meeting_name(meeting)}"


def unseen_ranks(snapshot: Snapshot) -> HangCause | None:
    found, waiting = waits_on_unseen(snapshot), {one.rank for one in snapshot.states if one.pending}
    if not (unseen := {rank for one in found for rank in one.unseen} - waiting):
        return None
    lack, remedy = _LACKS[snapshot.evidence]
    return cause_of(
        "hang",
        (),
        f"{some_of(list(map(_waits, found)), 2)}.",
        f"{lack.format(rank_list(unseen))}, so it is unknown which rank is at fault.",
        remedy=remedy,
    )


def all_entered(snapshot: Snapshot) -> HangCause | None:
    known = (one for one in meetings(snapshot) if one.group or snapshot.evidence == "live")
    found = (one for one in known if one.waiting and one.has_all_members)
    if not (meeting := next((one for one in found if not (one.awaited or one.unseen)), None)):
        return None
    finished = f", and {rank_list(meeting.finished)} finished it" if meeting.finished else ""
    causes = "the network, or a GPU that never reached it"
    if meeting.call.operation == "alltoall":
        causes = f"split sizes that do not match, {causes}"
    return cause_of(
        "hang",
        (),
        f"{capitalized(_waits(meeting))}{in_step(snapshot.states)}{finished}.",
        "No rank is missing from it, and the calls agree as far as they were recorded.",
        f"That leaves {'the network' if snapshot.world.backend == 'gloo' else causes}.",
        remedy="Read the hosts' kernel logs, and test the links with commbench pairs.",
    )


def unexplained(snapshot: Snapshot) -> HangCause | None:
    _, remedy = _LACKS[snapshot.evidence]
    if waits := [one for one in meetings(snapshot) if one.waiting]:
        waits.sort(key=lambda one: -len(one.waiting))
        sentences = (
            f"{some_of(list(map(_waits, waits)), 2)}.",
            "It is unknown which ranks are missing there, and so which rank is at fault.",
        )
        return cause_of("hang", (), *sentences, remedy=remedy)
    if errors := [one for one in snapshot.states if one.error]:
        first = min(errors, key=lambda one: one.failed_at or 0)
        sentences = (
            f'Rank {first.rank} reports "{first.error}".',
            "That follows from another rank's end or delay, or from the network.",
        )
        return cause_of("hang", (), *sentences, remedy=remedy)
    if snapshot.stalled_s is None:
        return None
    places = group_by(
        (one for one in snapshot.states if one.status != "exited"), lambda one: one.site
    ).values()
    where = (
        f"{rank_list(one.rank for one in alike)} stopped{in_step(alike)}{at_site(alike[0].site)}"
        for alike in places
    )
    waiting = "No rank waits for another."
    if not all(one.has_all_groups for one in snapshot.states):
        waiting = "Set TORCH_NCCL_TRACE_BUFFER_SIZE=2000 to see which rank waits for which."
    return cause_of(
        "hang",
        (),
        f"{capitalized(few(where, 3, '; '))}.",
        waiting if len(snapshot.states) == snapshot.world.world_size > 1 else "",
        remedy="If that work only takes long, nothing is wrong.",
    )
