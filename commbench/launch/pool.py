"""The pool of worker processes. The base class runs one worker per rank on this machine."""

import os
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from commbench.core.backends import MPI
from commbench.core.errors import RunError
from commbench.core.world import World
from commbench.host.machine import allow_many_files, allowed_cores, visible_gpus
from commbench.host.topology import local_placements
from commbench.launch.commands import Command, GetStatus, Start
from commbench.launch.event_loop import Channel, EventLoop
from commbench.launch.events import Event, Lost, RankStatus, Signaled
from commbench.launch.forking import Forker, can_fork
from commbench.launch.launcher import Launcher
from commbench.launch.mpiexec import spawn_mpi_workers
from commbench.launch.process import Worker, spawn_worker
from commbench.planning.requests import Request

TICK_S = 1.0

# An event, and the rank that it is from.
RankEvent = tuple[int, Event]


class WorkerPool:
    def __init__(
        self,
        loop: EventLoop,
        verbose: bool,
        requests: Sequence[Request],
        launcher: Launcher | None = None,
    ) -> None:
        self._loop = loop
        self._actual_values = {
            (name, one.env[name]): value
            for one in requests
            for name, value in one.actual_env.items()
        }
        self._verbose = verbose
        self._rank = launcher.rank if launcher else 0
        # A shell that set the variables may exit normally; a launcher exits only if it is killed.
        self._launcher_pid = os.getppid() if launcher and launcher.name != "env" else None
        # Each rank's host.
        self.hosts: Sequence[str] = ()
        # The benchmarks that the next workers will run, whose imports they can share.
        self.benchmarks: Sequence[str] = ()
        self._workers: dict[int, Worker] = {}
        self._forker: Forker | None = None
        self._has_private_network = False
        # Resources that must last as long as the workers.
        self._held = ExitStack()
        self._queued: list[RankEvent] = []

    def rank_name(self, rank: int) -> str:
        return f"Rank {rank}"

    def _start(self, world: World, env: dict[str, str], timeout_s: float) -> None:
        folder = self._held.enter_context(
            tempfile.TemporaryDirectory(prefix="commbench-", ignore_cleanup_errors=True)
        )
        loopback = "lo" if sys.platform == "linux" else "lo0"
        gpus = () if world.on_cpu else visible_gpus().found
        host, count = socket.gethostname(), world.world_size
        allow_many_files()
        self.hosts = self.hosts if len(self.hosts) >= count else [host] * count
        placements = local_placements(host, loopback, count, allowed_cores(), gpus)
        starts = [
            self._with_actual_env(Start(world, rank, placement, env, timeout_s, folder))
            for rank, placement in enumerate(placements)
        ]
        if world.backend == MPI:
            self._workers = dict(enumerate(spawn_mpi_workers(starts, self._loop, self._verbose)))
        elif can_fork(world) or self._has_private_network:
            self._forker = Forker(
                starts, self.benchmarks, self._has_private_network, self._loop, self._verbose
            )
            self._held.callback(self._forker.close)
            self._workers = dict(enumerate(self._forker.workers))
        else:
            for start in starts:
                self.spawn(start)

    def spawn(self, start: Start) -> None:
        start = self._with_actual_env(start)
        self._workers[start.rank] = spawn_worker(start, self._loop, self._verbose)

    def _with_actual_env(self, start: Start) -> Start:
        env = {
            name: self._actual_values.get((name, text), text) for name, text in start.env.items()
        }
        return replace(start, env=env)

    def send(self, ranks: range, command: Command) -> None:
        for rank, worker in self._workers.items():
            if isinstance(command, GetStatus) and worker.is_stopped:
                self._queued.append((rank, RankStatus(stopped=True)))
            elif rank in ranks:
                worker.send(command)

    def receive(self, seconds: float = TICK_S) -> list[RankEvent]:
        """The first events that arrive within `seconds`, or within TICK_S if that is shorter."""
        events, self._queued = self._queued, []
        waiting = not events and not self._loop.signals
        arrived = self._loop.wait(min(max(seconds, 0), TICK_S) if waiting else 0)
        if self._forker:
            # Reaps the forker as soon as it has exited.
            self._forker.pids()
        workers = {worker.channel: worker for worker in self._workers.values()}
        for channel, line in arrived:
            if worker := workers.get(channel):
                events.append((worker.rank, worker.event(line)))
            else:
                events += self._handle_remote(channel, line)
        if not arrived:
            exits = ((rank, worker.poll_exit()) for rank, worker in self._workers.items())
            events += [(rank, exited) for rank, exited in exits if exited]
        if self._launcher_pid not in (None, os.getppid()):
            self._launcher_pid = None
            events.append((self._rank, Lost(self._rank, "lost its launcher", "it has exited")))
        while self._loop.signals:
            events.append((self._rank, Signaled(self._loop.signals.pop(0))))
        return events

    def extend_timeout(self) -> None:
        """Tells other hosts to wait longer, because reading or saving results can be slow."""

    def stop_workers(self) -> None:
        workers, self._workers = self._workers.values(), {}
        for worker in workers:
            worker.end()
        for worker in workers:
            worker.close()
        self._held.close()
        self._forker = None

    def restart(
        self, world: World, env: dict[str, str], timeout_s: float, has_private_network: bool = False
    ) -> None:
        """Replaces any running workers with new ones. The caller must stop them when it is done."""
        self.stop_workers()
        self._has_private_network = has_private_network
        try:
            self._start(world, env, timeout_s)
        except OSError as error:
            raise RunError(f"Cannot start the ranks: {error.strerror or error}.") from None

    def _handle_remote(self, channel: Channel, line: bytes | None) -> list[RankEvent]:
        """Handles a line from another rank of a launcher's job."""
        return []


@contextmanager
def open_event_loop() -> Iterator[EventLoop]:
    loop = EventLoop()
    try:
        with loop.queuing_signals():
            yield loop
    finally:
        loop.close()
