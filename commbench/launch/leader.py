"""Rank 0 of a launcher's job: runs its own worker, and controls the other ranks' remotely."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from pydantic import ValidationError

from commbench.core.errors import RunError, UsageError
from commbench.core.world import World
from commbench.host.topology import Topology, is_loopback
from commbench.launch.alarm import WakeUpAlarm
from commbench.launch.commands import COMMAND, Command, End, Ping, Start, Stop, StoreAddress
from commbench.launch.event_loop import Channel, EventLoop
from commbench.launch.events import EVENT, Lost, Pong
from commbench.launch.launcher import LOOPBACK, Launcher
from commbench.launch.pool import TICK_S, RankEvent, WorkerPool, open_event_loop
from commbench.launch.rendezvous import Rendezvous, describe_member, listen, own_address
from commbench.planning.requests import Request
from commbench.text.wording import encodable

# Pings are rare, because each wakes a process that may share its core with a worker.
PINGS_PER_TIMEOUT = 4
# A stopped rank is resumed only after the others have timed out.
WAKE_MARGIN_S = 1.5
FILE_ALLOWANCE_S = 60.0


class LeaderPool(WorkerPool):
    def __init__(
        self,
        rendezvous: Rendezvous,
        requests: Sequence[Request],
        alarm: WakeUpAlarm,
        timeout_s: float,
        verbose: bool,
    ) -> None:
        super().__init__(rendezvous.loop, verbose, requests, rendezvous.launcher)
        self._launcher, self._ranks, self._alarm = rendezvous.launcher, rendezvous.ranks, alarm
        hellos = [rendezvous.hellos[rank] for rank in range(1, self._launcher.size)]
        addresses = (own_address(channel.connection) for channel in self._ranks)
        outward = next((address for address in addresses if not is_loopback(address)), LOOPBACK)
        members = (describe_member(outward), *(hello.member for hello in hellos))
        self.topology = Topology(self._launcher.name, members)
        self.hosts = self.topology.hosts
        # What each rank was asked to do.
        self.requests = [tuple(requests), *(hello.requests for hello in hellos)]
        self._timeout_s = timeout_s
        self._unanswered: dict[int, float] = {}
        self._pinged_at = 0.0
        self._ping()

    def rank_name(self, rank: int) -> str:
        return f"Rank {rank} on {self.hosts[rank]}" if self.topology.spans_hosts else f"Rank {rank}"

    def _start(self, world: World, env: dict[str, str], timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._ping()
        if world.launcher is None:
            super()._start(world, env, timeout_s)
            return
        placements = self.topology.placements(world.on_cpu)
        with listen(self._launcher, 0) as listener:
            store = StoreAddress(LOOPBACK, listener.getsockname()[1])
            start = Start(world, 0, placements[0], env, timeout_s, store)
            self.spawn(replace(start, store=replace(store, listening_fd=listener.fileno())))
        for channel, rank in self._ranks.items():
            self._loop.send(
                channel,
                COMMAND.dump_json(replace(start, rank=rank, placement=placements[rank])),
            )

    def send(self, ranks: range, command: Command) -> None:
        super().send(ranks, command)
        line = COMMAND.dump_json(command)
        for channel, rank in self._ranks.items():
            if rank in ranks:
                self._loop.send(channel, line)

    def receive(self, seconds: float = TICK_S) -> list[RankEvent]:
        pause_s = self._timeout_s / PINGS_PER_TIMEOUT
        if time.monotonic() >= self._pinged_at + pause_s:
            self._ping()
        events = super().receive(min(seconds, pause_s))
        # The oldest comes first.
        for rank, since in list(self._unanswered.items()):
            if time.monotonic() < since + self._timeout_s - pause_s:
                break
            del self._unanswered[rank]
            events.append((rank, Lost.silent(rank)))
        return events

    def stop_workers(self) -> None:
        self.send(range(1, self._launcher.size), Stop())
        super().stop_workers()

    def extend_timeout(self) -> None:
        self._ping(FILE_ALLOWANCE_S)
        # The next call of `receive` pings again, which restores the normal timeout.
        self._pinged_at = -math.inf

    def _ping(self, allowance_s: float = 0.0) -> None:
        self._pinged_at = time.monotonic()
        self._alarm.set(self._timeout_s + allowance_s + WAKE_MARGIN_S)
        self.send(range(1, self._launcher.size), Ping(self._timeout_s + allowance_s))
        for rank in self._ranks.values():
            self._unanswered.setdefault(rank, self._pinged_at)

    def _handle_remote(self, channel: Channel, line: bytes | None) -> list[RankEvent]:
        rank = self._ranks[channel]
        self._unanswered.pop(rank, None)
        if line is None:
            del self._ranks[channel]
            return [(rank, Lost.dead(rank))]
        try:
            event = EVENT.validate_json(line)
        except ValidationError:
            return [(rank, Lost(rank, "could not be read", "install the same commbench on it"))]
        return [] if isinstance(event, Pong) else [(rank, event)]


@contextmanager
def lead(
    launcher: Launcher, requests: Sequence[Request], timeout_s: float, verbose: bool
) -> Iterator[LeaderPool]:
    """Waits for the other ranks. When the block ends, they get its outcome and exit with it."""
    with open_event_loop() as loop, closing(WakeUpAlarm()) as alarm:
        rendezvous = Rendezvous(launcher, loop)
        alarm.set(timeout_s + WAKE_MARGIN_S)
        try:
            rendezvous.wait_for_all(timeout_s)
            yield LeaderPool(rendezvous, requests, alarm, timeout_s, verbose)
        except BaseException as error:
            _send(loop, rendezvous.clients, _end_message(error))
            raise
        _send(loop, rendezvous.clients, End("complete"))


def _end_message(error: BaseException) -> End:
    if isinstance(error, KeyboardInterrupt):
        return End("interrupted", str(error))
    if isinstance(error, UsageError):
        return End("refused", str(error))
    if isinstance(error, RunError):
        return End("failed", str(error), failure=error.failure)
    return End("failed", f"Rank 0 failed: {type(error).__name__}: {error}")


def _send(loop: EventLoop, channels: Sequence[Channel], end: End) -> None:
    line = COMMAND.dump_json(replace(end, reason=encodable(end.reason)))
    for channel in channels:
        loop.send(channel, line)
