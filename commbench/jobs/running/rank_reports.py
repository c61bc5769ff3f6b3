"""Turns what the hook says of a job's ranks into a snapshot's states."""

import base64
import linecache
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath

from commbench.core.errors import InputError
from commbench.core.nccl_debug import MAX_QUOTED
from commbench.core.redaction import redacted_text
from commbench.jobs.hangs.cause import is_consequence
from commbench.jobs.hangs.flight_recorder import is_users_file, read_dump
from commbench.jobs.hangs.record import RECEIVE, SEND, Frame, RankState, RecentCall, Status
from commbench.jobs.record import UNKNOWN, TracedGroup
from commbench.jobs.traces.known_kernels import operation_in
from commbench.text.wording import encodable

# A function, its file and a line. The innermost comes first.
Stack = Sequence[tuple[str, str, int]]
MOST_FRAMES = 48
_C10D = re.compile(r"torch/distributed/(?:distributed_c10d|rendezvous|elastic/utils/store)\.py")
_MAY_WAIT = re.compile(r"torch/(?:distributed|autograd|nn/parallel|_ops|futures)")
_FATAL_FRAME = re.compile(r'File "(.*)", line ([0-9]+) in (.*)')


@dataclass(frozen=True)
class Place:
    """What a rank said of itself while it was healthy."""

    rank: int
    size: int
    host: str
    pid: int
    thread: int
    # The same on all of a job's hosts.
    job: str = ""
    backend: str | None = None
    on_host: Sequence[int] = ()
    # At the optimizer's step.
    step_stack: Stack = ()
    step_loops: Sequence[tuple[str, int, int]] = ()


@dataclass(frozen=True)
class RankReport:
    status: Status
    # How many it has finished.
    steps: int | None = None
    stalled_s: float = 0.0
    stack: Stack = ()
    error: str | None = None
    failed_at: float | None = None
    dumps: Sequence[str] = ()
    members: Mapping[str, Sequence[int]] = field(default_factory=dict)
    # A group, "send" or "recv", the peer's place in the group, and how many.
    messages: Sequence[tuple[str, str, int, int]] = ()
    call_count: int | None = None


def report_of_dead(place: Place, fatal: str, steps: int | None) -> RankReport:
    """`fatal` is what Python's faulthandler wrote. SIGKILL leaves nothing."""
    threads = re.split(r"(?m)^(?=(?:Current t|T)hread 0x)", fatal)
    own = next((one for one in threads if f"{place.thread:x} (" in one.partition("\n")[0]), "")
    stack = [(name, file, int(line)) for file, line, name in _FATAL_FRAME.findall(own)]
    if not (signal := re.search("Fatal Python error: (.*)", fatal)):
        return RankReport("terminated" if fatal else "died", steps, stack=stack)
    is_of_gloo = (
        signal[1] == "Aborted" and place.backend == "gloo" and "Current thread" not in fatal
    )
    status: Status = "aborted" if is_of_gloo and _may_wait(stack) else "died"
    return RankReport(status, steps, stack=stack, error=signal[1])


def states_of(
    reports: Mapping[int, tuple[Place, RankReport]],
) -> tuple[list[RankState], list[TracedGroup]]:
    groups: dict[str, TracedGroup] = {}
    states = []
    for rank, (place, report) in sorted(reports.items()):
        stack = [one for one in report.stack if "commbench_hook" not in one[1]]
        calls = list(_recorded_calls(place, report, groups))
        is_recorded = bool(calls) or report.call_count == 0
        if report.status == "crashed" and is_consequence(report.error) and calls:
            # A call that failed counts as finished.
            is_message = _c10d_operation(stack) in (SEND, RECEIVE) or "pipelining" in stack[0][1]
            calls[-1] = replace(calls[-1], is_pending=calls[-1].is_pending or not is_message)
        if place.backend == "gloo" and _may_wait(stack):
            calls += _pending_messages(rank, reports, groups)
        has_waited = report.status != "crashed" or is_consequence(report.error)
        operation = _c10d_operation(stack) or (
            UNKNOWN if _may_wait(stack) and not is_recorded else None
        )
        if operation and has_waited and not any(call.is_pending for call in calls):
            calls.append(RecentCall(None, operation, is_unusual=bool(report.steps)))
        step, loop_depth = _position(place, stack, report)
        error = report.error and redacted_text(encodable(" ".join(report.error.split())))
        state = RankState(
            rank,
            report.status,
            tuple(calls),
            # On a GPU, the stack alone does not show whether a rank waits for another.
            has_all_groups=is_recorded or place.backend != "nccl" or not stack,
            stack=tuple(map(_frame, stack[:MOST_FRAMES])),
            step=step,
            loop_depth=loop_depth,
            error=error and error[: 2 * MAX_QUOTED],
            failed_at=report.failed_at,
        )
        states.append(state)
    return states, list(groups.values())


def _recorded_calls(
    place: Place, report: RankReport, groups: dict[str, TracedGroup]
) -> Iterator[RecentCall]:
    for dump in report.dumps:
        try:
            recorded = read_dump(base64.b64decode(dump), report.members)
        except InputError:
            continue
        # A group with both backends numbers the calls of each separately.
        suffix = "@gloo" if recorded.backend == "gloo" and place.backend != "gloo" else ""
        for name, group in recorded.groups.items():
            if recorded.calls or name not in groups:
                described = group if group.description else groups.get(name + suffix, group)
                groups[name + suffix] = replace(described, name=name + suffix)
        yield from (replace(call, group=f"{call.group}{suffix}") for call in recorded.calls)


def _pending_messages(
    rank: int, reports: Mapping[int, tuple[Place, RankReport]], groups: dict[str, TracedGroup]
) -> Iterator[RecentCall]:
    """A send is pending if its peer has made fewer receives, and the other way around."""
    _, report = reports[rank]
    for name, direction, place, count in report.messages:
        if place >= len(members := report.members.get(name, ())):
            continue
        _, other = reports.get(peer := members[place], (None, RankReport("silent")))
        opposite = name, "recv" if direction == "send" else "send", members.index(rank)
        if count > sum(one[3] for one in other.messages if one[:3] == opposite):
            group = groups.setdefault(f"{name}@messages", TracedGroup(f"{name}@messages"))
            yield RecentCall(group.name, SEND if direction == "send" else RECEIVE, peer=peer)


def _c10d_operation(stack: Stack) -> str | None:
    """The function of torch.distributed in which the rank is blocked."""
    if not (stack and _C10D.search(stack[0][1])):
        return None
    *_, name = (function for function, file, _ in stack if _C10D.search(file))
    operation = {"send": SEND, "recv": RECEIVE}.get(name) or operation_in(name)
    # A rank that shuts down has left the others, and does not wait for them.
    return None if "destroy" in name else name if operation in (UNKNOWN, "sendrecv") else operation


def _may_wait(stack: Stack) -> bool:
    return any(
        _MAY_WAIT.search(file) or "wait(" in linecache.getline(file, line)
        for _, file, line in stack[:1]
    )


def _position(place: Place, stack: Stack, report: RankReport) -> tuple[int | None, int | None]:
    """The rank's step, and how many of the loops around the optimizer's step it is in."""
    if not report.steps:
        return report.steps, None
    if not stack:
        return report.steps + (report.status != "exited"), None
    depth = sum(
        any(file == own and first <= line <= last for _, own, line in stack)
        for file, first, last in place.step_loops
    )
    pairs = zip(reversed(stack), reversed(place.step_stack), strict=False)
    now, then = next(((a, b) for a, b in pairs if a != b), (stack[0], stack[0]))
    # What follows the optimizer's step, such as logging, still belongs to the same step.
    is_after_step = now[:2] == then[:2] and now[2] > then[2]
    return report.steps + (not is_after_step), depth


def _frame(entry: tuple[str, str, int]) -> Frame:
    function, file, line = entry
    is_users = is_users_file(file) or file == "<string>"
    name = "/".join(PurePath(file).parts[-1 if is_users else -2 :])
    return Frame(encodable(function), redacted_text(encodable(name)), line, is_users)
