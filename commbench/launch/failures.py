"""Turns a failure or a hang into an error that names the rank, the phase and the cause."""

import signal
from collections.abc import Callable, Mapping, Sequence

from commbench.core.errors import Failure, FailureKind, Interruption, RunError
from commbench.launch.events import JOINING, Crashed, Exited, Fault, Lost, RankStatus, Signaled
from commbench.text.wording import rank_list

Name = Callable[[int], str]

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def failure(
    faults: Mapping[int, Fault], name: Name, hosts: Sequence[str], phase: str
) -> RunError | Interruption:
    """`faults` are in the order in which they were reported. `hosts` has each rank's host."""
    rank, fault = min(faults.items(), key=lambda item: _precedence(item[1]))
    kind: FailureKind
    match fault:
        case Signaled():
            return Interruption(f"{name(rank)} got {fault.name} while {phase}.")
        case Lost():
            rank, kind, details = fault.rank, fault.failure, ""
            text = f"{fault.how} while {phase}: {fault.why}."
        case Exited():
            kind, details = "died", fault.output
            text = f"died while {phase}: {_cause_of_death(fault.code)}."
        case Crashed():
            kind = "out-of-memory" if fault.cause == "out-of-memory" else "exception"
            cause, details = fault.message.partition("\n")[0], fault.traceback
            text = f"failed while {phase}: {cause}"
    return RunError(f"{name(rank)} {text}", details, failure=Failure.of(kind, [rank], hosts))


def _precedence(fault: Fault) -> int:
    """Lower is more likely the cause. Launchers signal the other ranks after one dies."""
    if isinstance(fault, Crashed):
        return 4 if fault.cause == "lost-peer" else 1
    if isinstance(fault, Exited) and -(fault.code or 0) in _STOP_SIGNALS:
        return 3
    return 2 if isinstance(fault, Signaled) else 0


def _cause_of_death(code: int | None) -> str:
    if code is None:
        return "its process ended"
    if code >= 0:
        return f"exit code {code}"
    if code == -signal.SIGKILL:
        return "killed by SIGKILL, which the kernel also sends when memory runs out"
    return f"killed by signal {-code} ({signal.strsignal(-code)})"


def hang(
    statuses: Sequence[RankStatus | None],
    name: Name,
    hosts: Sequence[str],
    phase: str,
    timeout_s: float,
    hint: str,
) -> RunError:
    """`statuses` has each rank's answer, or None for one that gave none."""
    positions = {rank: one.position for rank, one in enumerate(statuses) if one}
    advice = f"If one step really takes that long, raise --timeout. {hint}".strip()
    if ranks := [rank for rank, one in enumerate(statuses) if one and one.stopped]:
        cause = f"{_subject(ranks, name, 'is', 'are')} stopped."
    elif ranks := [rank for rank, one in enumerate(statuses) if one is None]:
        cause = (
            f"{_subject(ranks, name, 'does', 'do')} not respond: stuck, stopped or disconnected."
        )
    elif (least := min(positions.values())) < max(positions.values()):
        ranks = [rank for rank, position in positions.items() if position == least]
        cause = f"{_subject(ranks, name, 'keeps', 'keep')} the others waiting. {advice}"
    elif phase == JOINING:
        cause = (
            "Every rank is running, but they cannot connect. Check the firewall between the "
            "hosts, and GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME."
        )
    else:
        cause = advice
    message = f"Timed out: no progress for {timeout_s:g} s while {phase}. {cause}"
    logs = [one.nccl_log for one in statuses if one]
    details = next((log for log in logs if "NCCL WARN" in log), "")
    details = details or next(iter(logs if phase == JOINING else ()), "")
    return RunError(message, details, failure=Failure.of("hang", ranks, hosts))


def _subject(ranks: Sequence[int], name: Name, singular: str, plural: str) -> str:
    if len(ranks) == 1:
        return f"{name(ranks[0])} {singular}"
    return f"{rank_list(ranks).capitalize()} {plural}"
