"""A worker process: gets commands from its parent over a socket, and sends events back."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import queue
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn

from commbench.core.plan import Inspection, Plan
from commbench.host import private_network
from commbench.host.machine import allow_many_files
from commbench.launch.commands import COMMAND, FORK_FLAG, Assign, Start
from commbench.worker.affinity import place_rank
from commbench.worker.position import position

if TYPE_CHECKING:
    from commbench.launch.events import Event

IMPORT_REPORT_S = 0.5
FINISH_WAIT_S = 2.0
_PR_SET_PDEATHSIG = 1


class _Parent:
    def __init__(self, address: str) -> None:
        """`address` is a file descriptor or, under mpiexec, the path of a socket."""
        if address.isdecimal():
            self._connection = socket.socket(fileno=int(address))
            self._connection.set_inheritable(False)
        else:
            self._connection = socket.socket(socket.AF_UNIX)
            self._connection.connect(address)
            self._connection.sendall(f"{os.getpid()}\n".encode())
        self.is_idle = False
        self._lines = self._connection.makefile("rb")
        self._sending = threading.Lock()
        self.tasks: queue.SimpleQueue[Plan | Inspection | None] = queue.SimpleQueue()

    def first_command(self) -> Start:
        start = COMMAND.validate_json(self._lines.readline())
        assert isinstance(start, Start)
        return start

    def emit(self, event: Event) -> None:
        from commbench.launch.events import EVENT

        line = EVENT.dump_json(event) + b"\n"
        with self._sending:
            self._connection.sendall(line)

    def listen(self) -> NoReturn:
        """The connection closes when the parent ends, however it ends."""
        from commbench.launch.events import RankStatus
        from commbench.worker.nccl_log import shown_lines

        with contextlib.suppress(OSError, ValueError):
            for line in self._lines:
                if isinstance(command := COMMAND.validate_json(line), Assign):
                    self.tasks.put(command.task)
                else:
                    self.emit(RankStatus(position(), nccl_log=shown_lines()))
        if self.is_idle:
            self.tasks.put(None)
            time.sleep(FINISH_WAIT_S)
        os._exit(3)


class _ImportWatcher:
    """A module finder that finds nothing, and only reports that imports are making progress."""

    def __init__(self, report: Callable[[], object]) -> None:
        self._report, self._reported_at = report, 0.0
        self._seen: set[str] = set()

    def find_spec(self, name: str, *rest: object) -> None:
        # A failing import is retried each time, possibly in an endless loop, so it counts once.
        is_new = name not in self._seen
        self._seen.add(name)
        if is_new and time.monotonic() > self._reported_at + IMPORT_REPORT_S:
            self._reported_at = time.monotonic()
            self._report()


def _die_with_parent() -> None:
    """A worker that is stopped, or stuck in native code, cannot see that its parent is gone."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _import_and_fork(argument: str) -> str:
    """Returns in each worker, with its address."""
    from commbench.worker.forking import fork_workers, import_shared, read_fork

    # Before an import starts a thread.
    if (fork := read_fork(argument)).has_private_network:
        private_network.enter()
    from commbench.launch.events import EVENT, Importing

    _die_with_parent()
    line = EVENT.dump_json(Importing()) + b"\n"
    sys.meta_path.insert(0, watcher := _ImportWatcher(lambda: os.write(fork.socket_fds[0], line)))
    shares_imports = import_shared(fork)
    sys.meta_path.remove(watcher)
    return str(fork_workers(fork, shares_imports))


def main() -> None:
    # Garbage collections take a tenth of the time of importing torch, and free nothing.
    gc.disable()
    assigned_at = time.monotonic()
    *flags, argument = sys.argv[1:]
    del sys.argv[1:]
    parent = _Parent(_import_and_fork(argument) if FORK_FLAG in flags else argument)
    start = parent.first_command()
    # Threads inherit the affinity, so it is set before anything starts one.
    place_rank(start.placement, start.world)
    _die_with_parent()
    allow_many_files()

    from commbench.launch.events import JOINING, Done, Importing, Progress
    from commbench.worker.crashes import explain

    listener = threading.Thread(target=parent.listen, daemon=True)
    listener.start()
    sys.meta_path.insert(0, _ImportWatcher(lambda: parent.emit(Importing())))
    task = parent.tasks.get()
    try:
        from commbench.worker.inspection import inspect_model
        from commbench.worker.pairwise import join_after_probing
        from commbench.worker.peers import join
        from commbench.worker.rank_runner import RankRunner

        gc.enable()
        if start.rank == 0:
            parent.emit(Progress(JOINING, 0.0))
        probes_links = isinstance(task, Plan) and task.probes_links
        peers = join_after_probing(start) if probes_links else join(start)
        while task is not None:
            parent.is_idle = False
            if isinstance(task, Inspection):
                inspect_model(task, peers, parent.emit)
            else:
                RankRunner(task, peers, parent.emit, assigned_at).run_plan()
            sys.stdout.flush()
            parent.is_idle = True
            parent.emit(Done())
            task, assigned_at = parent.tasks.get(), time.monotonic()
        peers.backend.finish()
        os._exit(0)
    # A user's module may call sys.exit, as argparse does.
    except (Exception, SystemExit) as error:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        with contextlib.suppress(OSError):
            parent.emit(explain(error, isinstance(task, Inspection)))
    # Exiting now would make the other ranks fail too, which would hide the cause.
    listener.join()


if __name__ == "__main__":
    main()
