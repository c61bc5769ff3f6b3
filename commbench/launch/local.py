"""Runs a plan on this machine, and ends every rank when one fails or hangs."""

from __future__ import annotations

import selectors
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from commbench.launch.process import RankProcess
from commbench.spec.errors import RunError
from commbench.spec.events import Event, Progress
from commbench.spec.models import known_shape
from commbench.spec.plan import Inspection, Plan

TICK_S = 1.0
# When one rank dies the others soon fail too. Waiting a moment shows which came first.
AFTERMATH_S = 0.3


def run_local(
    task: Plan | Inspection, on_event: Callable[[Event | None], None], verbose: bool
) -> None:
    """Passes on the ranks' events, and None after each quiet second. No rank outlives the call."""
    ranks: list[RankProcess] = []
    with tempfile.TemporaryDirectory(prefix="commbench-", ignore_cleanup_errors=True) as folder:
        try:
            for rank in range(task.world.world_size):
                ranks.append(RankProcess(rank, task, Path(folder), verbose))
            for process in ranks:
                process.send_job()
            _watch(ranks, task, on_event)
        finally:
            for process in ranks:
                process.kill()
            for process in ranks:
                process.close()


def _watch(
    ranks: Sequence[RankProcess], task: Plan | Inspection, on_event: Callable[[Event | None], None]
) -> None:
    phase, timeout_s = "starting", task.sampling.timeout_s
    deadline = time.monotonic() + timeout_s
    failing = False
    with selectors.DefaultSelector() as selector:
        for process in ranks:
            selector.register(process.events_fd, selectors.EVENT_READ, process)
        while selector.get_map():
            ready = selector.select(min(TICK_S, max(deadline - time.monotonic(), 0)))
            if not ready:
                if time.monotonic() >= deadline:
                    raise _failure(ranks, phase) if failing else _hang(ranks, phase, task)
                on_event(None)
            for key, _ in ready:
                events = key.data.read_events()
                if events is None:
                    selector.unregister(key.fd)
                for event in events or ():
                    phase = event.phase if isinstance(event, Progress) else phase
                    on_event(event)
                if not failing:
                    failing = bool(key.data.crash or key.data.exit_code)
                    deadline = time.monotonic() + (AFTERMATH_S if failing else timeout_s)
    if failing:
        raise _failure(ranks, phase)


def _failure(ranks: Sequence[RankProcess], phase: str) -> RunError:
    """A rank that died without a word is the cause; failing that, the first to complain."""
    for process in ranks:
        if process.crash is None and (code := process.exit_code):
            message = f"{process.name} died while {phase}: {_cause_of_death(code)}."
            return RunError(message, process.log_tail())
    crashes = {process: process.crash for process in ranks if process.crash}
    process, crash = min(crashes.items(), key=lambda item: item[1].at_s)
    # Code that exits, as argparse does, has usually printed why.
    printed = process.log_tail() if "SystemExit" in crash.message else ""
    message = f"{process.name} failed while {phase}: {crash.message.splitlines()[0]}"
    return RunError(message, f"{printed}\n{crash.traceback}".strip())


def _cause_of_death(code: int) -> str:
    if code > 0:
        return f"exit code {code}"
    if code == -signal.SIGKILL:
        return "killed by SIGKILL, which the kernel also sends when memory runs out"
    return f"killed by signal {-code} ({signal.strsignal(-code)})"


def _hang(ranks: Sequence[RankProcess], phase: str, task: Plan | Inspection) -> RunError:
    stopped = [str(process.rank) for process in ranks if process.is_stopped]
    cause = (
        f"Rank {', '.join(stopped)} is stopped."
        if stopped
        else "If one step really takes that long, raise --timeout." + _hang_hint(task)
    )
    timeout_s = task.sampling.timeout_s
    return RunError(f"Timed out: no progress for {timeout_s:g} s while {phase}. {cause}")


def _hang_hint(task: Plan | Inspection) -> str:
    case = task.cases[0] if isinstance(task, Plan) else None
    if case and case.model and not known_shape(case.model) and not case.find_unused:
        return " A model that skips parameters in some steps or on some ranks needs --find-unused."
    return ""
