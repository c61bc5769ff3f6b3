"""Starts the user's command, finds the processes that it started, and passes signals on."""

import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from commbench.core.errors import UsageError
from commbench.core.redaction import redacted_command
from commbench.jobs.hook.commbench_hook.channel import SETTINGS_VARIABLE

STARTUP = Path(__file__).parents[1] / "hook"
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_SHELL = re.compile("(ba|da|a|k|z|c|tc)?sh|fish")
# A terminal sends these to all of a job's processes. A scheduler may send the others.
_TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGHUP)
_ENDING_SIGNALS = (*_TERMINAL_SIGNALS, signal.SIGTERM)


class JobProcess:
    def __init__(self, command: Sequence[str], settings: Mapping[str, Any], output: int) -> None:
        """The job's standard output goes to the descriptor `output`."""
        # As in a shell, the command may begin with variables.
        assignments = list(itertools.takewhile(_ASSIGNMENT.match, command))
        if not (command := command[len(assignments) :]):
            raise UsageError("The job's command only sets variables. Add the program to run.")
        environment = os.environ | dict(one.split("=", 1) for one in assignments)
        self._marker = json.dumps(settings)
        paths = os.pathsep.join(filter(None, [str(STARTUP), environment.get("PYTHONPATH")]))
        try:
            self._process = subprocess.Popen(
                command,
                stdout=output,
                env=environment | {SETTINGS_VARIABLE: self._marker, "PYTHONPATH": paths},
                # MPICH's launcher passes its ranks a descriptor.
                close_fds=False,
                start_new_session=True,
            )
        except OSError as error:
            program = redacted_command(command[:1])
            advice = " Give its words separately, without quotes." if " " in command[0] else ""
            raise UsageError(f"Cannot run {program}: {error.strerror}.{advice}") from None
        self.root = psutil.Process(self._process.pid)
        # The processes on this host that have imported torch, and those that train.
        self.torch_users: set[psutil.Process] = set()
        self.ranks: dict[psutil.Process, int] = {}
        self.was_told_to_end = False
        # Shells that got a signal, each with the part of the job that it runs.
        self._signalled_shells: list[tuple[psutil.Process, psutil.Process, int]] = []

    def exit_code(self) -> int | None:
        return self._process.poll()

    def family(self) -> set[psutil.Process]:
        family = {self.root, *descendants([self.root])}
        family.update(filter(self._has_marker, psutil.process_iter()))
        return set(filter(is_alive, family))

    def member(self, pid: int) -> psutil.Process | None:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if self._has_marker(process) or self.root in (process, *process.parents()):
                return process
        return None

    def _has_marker(self, process: psutil.Process) -> bool:
        """A daemon is no longer a descendant, but still has this job's variable."""
        with contextlib.suppress(psutil.Error):
            is_newer = process.create_time() >= self.root.create_time()
            return is_newer and process.environ().get(SETTINGS_VARIABLE) == self._marker
        return False

    def scripts(self) -> set[psutil.Process]:
        """The ranks, and the processes that will become ranks as far as one can tell."""
        known = set(filter(is_alive, {*self.torch_users, *self.ranks}))
        return (known - _ancestors(known) | self.ranks.keys()) & known

    def launchers(self) -> set[psutil.Process]:
        """The command itself, and every process between it and a script."""
        scripts = self.scripts()
        return ((_ancestors(scripts) & self.family()) | {self.root}) - scripts

    @contextlib.contextmanager
    def forwarding_signals(self) -> Iterator[None]:
        handlers = {}
        if threading.current_thread() is threading.main_thread():
            for number in (*_ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    handlers[number] = signal.signal(number, self._forward)
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def _forward(self, number: int, frame: object) -> None:
        self.was_told_to_end |= number in _ENDING_SIGNALS
        if number in _TERMINAL_SIGNALS:
            with contextlib.suppress(OSError):
                os.killpg(self.root.pid, number)
        else:
            self._send(self.root, number)

    def _send(self, process: psutil.Process, number: int) -> None:
        with contextlib.suppress(psutil.Error):
            if is_shell(process):
                parts = {*self.launchers(), *self.scripts()}.intersection(process.children())
                self._signalled_shells += [(process, part, number) for part in parts]
            process.send_signal(number)

    def is_running(self) -> bool:
        """Also passes on a signal that ended a shell, which leaves its command running."""
        is_running = self.exit_code() is None
        for shell, part, number in list(self._signalled_shells):
            if not is_alive(shell):
                self._signalled_shells.remove((shell, part, number))
                self._send(part, number)
        waiting = (*self.torch_users, *self.ranks) if self.was_told_to_end else ()
        return is_running or bool(self._signalled_shells) or any(map(is_alive, waiting))


def descendants(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found.update(process.children(recursive=True))
    return found


def _ancestors(processes: Iterable[psutil.Process]) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found.update(process.parents())
    return found


def is_shell(process: psutil.Process) -> bool:
    return bool(_SHELL.fullmatch(Path(process.exe()).name))


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
