"""Starts and stops a worker: the child process that does one rank's measuring."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import psutil

from commbench.core.backends import MPI
from commbench.core.variables import THREAD_VARIABLES
from commbench.host.topology import INTERFACE_VARIABLE
from commbench.launch.commands import COMMAND, Command, Start, StoreAddress
from commbench.launch.event_loop import EventLoop
from commbench.launch.events import EVENT, Crashed, Event, Exited
from commbench.launch.output import OutputTail

# -P: a user's own torch.py or random.py in this folder must not be imported.
WORKER_COMMAND = (sys.executable, "-P", "-m", "commbench.worker")
# A process that is stuck in a driver does not exit even when it is killed.
END_WAIT_S = 2.0


class Process(Protocol):
    @property
    def pid(self) -> int: ...

    @property
    def returncode(self) -> int | None: ...

    def poll(self) -> int | None: ...

    def wait(self, timeout: float) -> int: ...


def start_process(
    command: list[str], environment: dict[str, str], output: OutputTail | None, fds: Sequence[int]
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=output.fileno() if output else 2,
        stderr=subprocess.STDOUT,
        pass_fds=fds,
        env=environment,
        # Ctrl-C then reaches only the parent, which shuts the ranks down cleanly.
        start_new_session=True,
    )


class Child:
    """A child process in its own session. Unless its output is shown, it is kept for errors."""

    def __init__(self, process: Process, output: OutputTail | None) -> None:
        self.process, self._output = process, output

    @classmethod
    def start(
        cls, command: list[str], environment: dict[str, str], verbose: bool, fds: Sequence[int] = ()
    ) -> Child:
        output = None if verbose else OutputTail()
        return cls(start_process(command, environment, output, fds), output)

    def wait(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(END_WAIT_S)

    def kill(self) -> None:
        """Also kills what a user's model has started, such as data loader processes."""
        if self.process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self.wait()
        if self._output:
            self._output.close()
            self._output = None

    def output_tail(self) -> str:
        return self._output.text() if self._output else ""


def spawn_worker(start: Start, loop: EventLoop, verbose: bool) -> Worker:
    ours, theirs = socket.socketpair()
    listening = start.store.listening_fd if isinstance(start.store, StoreAddress) else None
    # Under MPICH's launcher, MPI starts up through this descriptor.
    of_mpi = int(os.environ.get("PMI_FD", 0)) if start.world.backend == MPI else None
    with theirs:
        fds = [theirs.fileno(), *filter(None, [listening, of_mpi])]
        child = Child.start([*WORKER_COMMAND, str(fds[0])], worker_environment(start), verbose, fds)
    return Worker(start, loop, ours, child)


class Worker:
    def __init__(
        self,
        start: Start,
        loop: EventLoop,
        connection: socket.socket,
        child: Child,
        mpi_pid: int | None = None,
    ) -> None:
        """`child` is the worker's process, or the mpiexec that started it as `mpi_pid`."""
        self.rank = start.rank
        self._loop, self._child = loop, child
        self._mpi_rank = psutil.Process(mpi_pid) if mpi_pid else None
        # Other workers are killed, but an MPI rank that does not finalize fails its whole job.
        self._ends_itself = start.world.backend == MPI
        self.channel = loop.register(connection)
        self.send(start)

    def send(self, command: Command) -> None:
        self._loop.send(self.channel, COMMAND.dump_json(command))

    def event(self, line: bytes | None) -> Event:
        if line is not None:
            event = EVENT.validate_json(line)
            # Code that exits, as argparse does, has usually printed why.
            if isinstance(event, Crashed) and event.cause == "exit":
                return replace(
                    event, traceback=f"{self._child.output_tail()}\n{event.traceback}".strip()
                )
            return event
        self._child.wait()
        return self.poll_exit() or Exited(None, self._child.output_tail())

    def poll_exit(self) -> Exited | None:
        """Its channel stays open after it dies if a process that it forked is still running."""
        code = self._child.process.poll()
        return None if code is None else Exited(code, self._child.output_tail())

    @property
    def is_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return self._process().status() == psutil.STATUS_STOPPED
        return False

    def _process(self) -> psutil.Process:
        own = self._child.process
        # Once a child has been reaped, its id may belong to another process.
        if own.returncode is not None and not self._mpi_rank:
            raise psutil.NoSuchProcess(own.pid)
        return self._mpi_rank or psutil.Process(own.pid)

    def end(self) -> None:
        """Does not wait; `close` does."""
        if not self._ends_itself:
            self._child.kill()
        elif self.is_stopped:
            self._process().kill()
        self._loop.unregister(self.channel)

    def close(self) -> None:
        self._child.wait()
        with contextlib.suppress(psutil.Error):
            self._process().kill()
        self._child.close()


def worker_environment(start: Start) -> dict[str, str]:
    environment = os.environ | dict.fromkeys(THREAD_VARIABLES, str(start.world.threads))
    environment["OPENBLAS_NUM_THREADS"] = "1"
    if interface := start.placement.interface:
        environment[INTERFACE_VARIABLE] = interface
        # A local run is never reachable from outside, whatever the shell has set.
        if start.world.backend == "nccl" and start.world.launcher is None:
            environment["NCCL_SOCKET_IFNAME"] = interface
    # An empty value in a suite unsets the variable.
    environment = {k: v for k, v in (environment | start.env).items() if v or k not in start.env}
    # Ranks must import this same package, even if it is not installed.
    home = Path(__file__).parents[2]
    if home.name not in ("site-packages", "dist-packages"):
        paths = [environment.get("PYTHONPATH"), str(home)]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return environment
