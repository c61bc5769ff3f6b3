"""Starts local workers as forks of one process, which imports torch once for all of them.

That process exits after forking. As a subreaper, we then become the workers' parent, so they are
watched, signaled and reaped like any other child.
"""

import contextlib
import ctypes
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

from commbench.core.backends import MPI
from commbench.core.world import World
from commbench.launch.commands import FORK_FLAG, Fork, Start
from commbench.launch.event_loop import EventLoop
from commbench.launch.output import OutputTail
from commbench.launch.process import (
    WORKER_COMMAND,
    Child,
    Worker,
    start_process,
    worker_environment,
)

_PR_SET_CHILD_SUBREAPER = 36
_POLL_INTERVAL_S = 0.005


def can_fork(world: World) -> bool:
    is_worthwhile = world.world_size > 1 and world.backend != MPI
    return is_worthwhile and sys.platform == "linux" and _adopt_orphans(False)


def _adopt_orphans(adopt: bool) -> bool:
    return bool(ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, int(adopt), 0, 0, 0) == 0)


class Forker:
    """The process that imports and forks."""

    def __init__(
        self,
        starts: Sequence[Start],
        benchmarks: Sequence[str],
        has_private_network: bool,
        loop: EventLoop,
        verbose: bool,
    ) -> None:
        with contextlib.ExitStack() as theirs:
            self._pid_file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
            self._pids: list[int] = []
            outputs = [None if verbose else OutputTail() for _ in starts]
            pairs = [socket.socketpair() for _ in starts]
            fork = Fork(
                tuple(benchmarks),
                has_private_network,
                self._pid_file.fileno(),
                tuple(theirs.enter_context(end).fileno() for _, end in pairs),
                tuple(output.fileno() for output in outputs if output),
            )
            _adopt_orphans(True)
            command = [*WORKER_COMMAND, FORK_FLAG, fork.as_argument()]
            fds = fork.pid_fd, *fork.socket_fds, *fork.output_fds
            self.process = start_process(command, worker_environment(starts[0]), outputs[0], fds)
        self.workers = [
            Worker(start, loop, ours, Child(_Forked(self, start.rank), output))
            for start, (ours, _), output in zip(starts, pairs, outputs, strict=True)
        ]

    def pids(self) -> list[int]:
        """Of the workers, once they are our children."""
        if not self._pids and self.process.poll() == 0:
            self._pids = list(map(int, os.pread(self._pid_file.fileno(), 1 << 20, 0).split()))
            _adopt_orphans(False)
        return self._pids

    def close(self) -> None:
        _adopt_orphans(False)
        self._pid_file.close()


class _Forked:
    """A worker's process, with Popen's interface. Until the fork, the forker stands in for it."""

    def __init__(self, forker: Forker, rank: int) -> None:
        self._forker, self._rank = forker, rank
        self.returncode: int | None = None

    @property
    def pid(self) -> int:
        pids = self._forker.pids()
        return pids[self._rank] if pids else self._forker.process.pid

    def poll(self) -> int | None:
        if not self._forker.pids():
            self.returncode = self._forker.process.returncode
        elif self.returncode is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
            except ChildProcessError:
                # The calling program ignores SIGCHLD, so the exit code is lost.
                pid, status = self.pid, 0
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def wait(self, timeout: float) -> int:
        deadline = time.monotonic() + timeout
        while (code := self.poll()) is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(WORKER_COMMAND, timeout)
            time.sleep(_POLL_INTERVAL_S)
        return code
