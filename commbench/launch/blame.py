"""Words a failure or a hang: which rank, in which phase, and why."""

from __future__ import annotations

import signal
from collections.abc import Callable, Mapping, Sequence

from commbench.core.errors import Interruption, RunError
from commbench.core.text import rank_list
from commbench.launch.events import Crashed, Exited, Lost, Signalled, Standing, Trouble

Name = Callable[[int], str]

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def failure(troubles: Mapping[int, Trouble], name: Name, phase: str) -> RunError | Interruption:
    """`troubles` are in the order in which they were heard of."""
    rank, trouble = min(troubles.items(), key=lambda item: _precedence(item[1]))
    match trouble:
        case Signalled():
            return Interruption(f"{name(rank)} got {trouble.name} while {phase}.")
        case Lost():
            return RunError(f"{name(trouble.rank)} {trouble.how} while {phase}: {trouble.why}.")
        case Exited():
            cause = _cause_of_death(trouble.code)
            return RunError(f"{name(rank)} died while {phase}: {cause}.", trouble.output)
        case Crashed():
            cause = trouble.message.partition("\n")[0]
            return RunError(f"{name(rank)} failed while {phase}: {cause}", trouble.traceback)


def _precedence(trouble: Trouble) -> int:
    """A launcher answers a death with signals; a scheduler's signal reaches the workers too."""
    if isinstance(trouble, Crashed):
        return 4 if trouble.lost_peer else 1
    if isinstance(trouble, Exited) and -(trouble.code or 0) in _STOP_SIGNALS:
        return 3
    return 2 if isinstance(trouble, Signalled) else 0


def _cause_of_death(code: int | None) -> str:
    if code is None:
        return "its process ended"
    if code >= 0:
        return f"exit code {code}"
    if code == -signal.SIGKILL:
        return "killed by SIGKILL, which the kernel also sends when memory runs out"
    return f"killed by signal {-code} ({signal.strsignal(-code)})"


def hang(
    standings: Sequence[Standing | None], name: Name, phase: str, timeout_s: float, hint: str
) -> RunError:
    """`standings` has each rank's answer, or None for one that gave none."""
    positions = {rank: one.position for rank, one in enumerate(standings) if one}
    stopped = [rank for rank, one in enumerate(standings) if one and one.stopped]
    silent = [rank for rank, one in enumerate(standings) if one is None]
    patience = f"If one step really takes that long, raise --timeout.{hint}"
    if stopped:
        cause = f"{_subject(stopped, name, 'is', 'are')} stopped."
    elif silent:
        cause = (
            f"{_subject(silent, name, 'does', 'do')} not answer: stuck, stopped, or behind a "
            "link that is cut."
        )
    elif (least := min(positions.values())) < max(positions.values()):
        behind = [rank for rank, position in positions.items() if position == least]
        cause = f"{_subject(behind, name, 'keeps', 'keep')} the others waiting. {patience}"
    elif phase == "joining":
        cause = (
            "Every rank is running, but they cannot connect. Check the firewall between the "
            "hosts, and GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME."
        )
    else:
        cause = patience
    return RunError(f"Timed out: no progress for {timeout_s:g} s while {phase}. {cause}")


def _subject(ranks: Sequence[int], name: Name, singular: str, plural: str) -> str:
    if len(ranks) == 1:
        return f"{name(ranks[0])} {singular}"
    return f"{rank_list(ranks).capitalize()} {plural}"
