"""A worker: the child process in which one rank's measuring happens."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import psutil

from commbench.launch.switchboard import Switchboard
from commbench.spec.events import EVENT, Crashed, Event, Exited
from commbench.spec.orders import ORDER, Order, Start, StoreAddress
from commbench.spec.roster import INTERFACE_VARIABLE
from commbench.spec.variables import THREAD_VARIABLES

OUTPUT_TAIL_BYTES = 4000
# A process stuck in a driver does not even end when killed.
END_WAIT_S = 2.0


class Worker:
    def __init__(self, start: Start, board: Switchboard, verbose: bool) -> None:
        self.rank = start.rank
        self._board = board
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        ours, theirs = socket.socketpair()
        listening = start.store.listening_fd if isinstance(start.store, StoreAddress) else None
        with theirs:
            self._process = subprocess.Popen(
                # -P: a user's own torch.py or random.py in this folder must not be imported.
                [sys.executable, "-P", "-m", "commbench.worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__ if verbose else self._output,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno(), *filter(None, [listening])],
                env=_environment(start),
                # Ctrl-C then reaches the parent alone, which ends the ranks in good order.
                start_new_session=True,
            )
        self.channel = board.plug(ours)
        self.send(start)

    def send(self, order: Order) -> None:
        self._board.send(self.channel, ORDER.dump_json(order))

    def event(self, line: bytes | None) -> Event:
        if line is not None:
            event = EVENT.validate_json(line)
            # Code that exits, as argparse does, has usually printed why.
            if isinstance(event, Crashed) and "SystemExit" in event.message:
                return replace(event, traceback=f"{self._output_tail()}\n{event.traceback}".strip())
            return event
        self._await_end()
        return Exited(self._process.returncode or 0, self._output_tail())

    def exit_unheard(self) -> Exited | None:
        """Its channel stays open past its death if a process that it forked lives on."""
        code = self._process.poll()
        return None if code is None else Exited(code, self._output_tail())

    @property
    def is_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
        return False

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self._board.unplug(self.channel)
        self._await_end()
        self._output.close()

    def _await_end(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(END_WAIT_S)

    def _output_tail(self) -> str:
        file = self._output.fileno()
        start = max(os.fstat(file).st_size - OUTPUT_TAIL_BYTES, 0)
        return os.pread(file, OUTPUT_TAIL_BYTES, start).decode(errors="replace").strip()


def _environment(start: Start) -> dict[str, str]:
    environment = os.environ | dict.fromkeys(THREAD_VARIABLES, str(start.world.threads))
    environment["OPENBLAS_NUM_THREADS"] = "1"
    if interface := start.seat.interface:
        environment[INTERFACE_VARIABLE] = interface
        # A local run is never reachable from outside, whatever the shell has set.
        if start.world.backend == "nccl" and start.world.launcher is None:
            environment["NCCL_SOCKET_IFNAME"] = interface
    # A suite's empty value stands for a variable that is not set.
    environment = {k: v for k, v in (environment | start.env).items() if v or k not in start.env}
    # Ranks must find this very package, also where it was imported without being installed.
    home = Path(__file__).parents[2]
    if home.name not in ("site-packages", "dist-packages"):
        paths = [environment.get("PYTHONPATH"), str(home)]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return environment
