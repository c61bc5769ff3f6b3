"""Rank 0 of a launcher's job: it runs its own worker, and steers the others' from afar."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from pydantic import ValidationError

from commbench.core.errors import RunError, UsageError
from commbench.core.plan import World
from commbench.core.roster import Roster, is_loopback
from commbench.core.text import encodable
from commbench.launch.alarm import WakeUpAlarm
from commbench.launch.events import EVENT, Lost, Pong
from commbench.launch.gathering import Gathering, listen
from commbench.launch.launcher import LOOPBACK, Launcher
from commbench.launch.member import describe_member, own_address
from commbench.launch.orders import ORDER, Dismiss, End, Order, Ping, Start, StoreAddress
from commbench.launch.site import TICK_S, Heard, Site, open_board
from commbench.launch.switchboard import Channel, Switchboard
from commbench.planning.requests import Request

# Pings are few, because each wakes a process that may share its core with a worker.
PINGS_A_TIMEOUT = 4
# A stopped rank is woken only once the others have given up on it.
WAKE_MARGIN_S = 1.5
FILE_ALLOWANCE_S = 60.0


class LeaderSite(Site):
    def __init__(
        self,
        gathering: Gathering,
        requests: Sequence[Request],
        alarm: WakeUpAlarm,
        timeout_s: float,
        verbose: bool,
    ) -> None:
        super().__init__(gathering.board, verbose, gathering.launcher)
        self._launcher, self._ranks, self._alarm = gathering.launcher, gathering.ranks, alarm
        hellos = [gathering.hellos[rank] for rank in range(1, self._launcher.size)]
        addresses = (own_address(channel.connection) for channel in self._ranks)
        outward = next((address for address in addresses if not is_loopback(address)), LOOPBACK)
        members = (describe_member(outward), *(hello.member for hello in hellos))
        self.roster = Roster(self._launcher.name, members)
        self.hosts = self.roster.hosts
        # What each rank was asked to do.
        self.requests = [tuple(requests), *(hello.requests for hello in hellos)]
        self._timeout_s = timeout_s
        self._unanswered: dict[int, float] = {}
        self._pinged_at = 0.0
        self._ping()

    def rank_name(self, rank: int) -> str:
        return f"Rank {rank}" + f" on {self.roster.hosts[rank]}" * self.roster.spans_hosts

    def _start(self, world: World, env: dict[str, str], timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._ping()
        if world.launcher is None:
            super()._start(world, env, timeout_s)
            return
        seats = self.roster.seats
        with listen(self._launcher, 0) as door:
            store = StoreAddress(LOOPBACK, door.getsockname()[1])
            start = Start(world, 0, seats[0], env, timeout_s, store)
            self.spawn(replace(start, store=replace(store, listening_fd=door.fileno())))
        for channel, rank in self._ranks.items():
            self._board.send(channel, ORDER.dump_json(replace(start, rank=rank, seat=seats[rank])))

    def send(self, ranks: range, order: Order) -> None:
        super().send(ranks, order)
        line = ORDER.dump_json(order)
        for channel, rank in self._ranks.items():
            if rank in ranks:
                self._board.send(channel, line)

    def receive(self, seconds: float = TICK_S) -> list[Heard]:
        pause_s = self._timeout_s / PINGS_A_TIMEOUT
        if time.monotonic() >= self._pinged_at + pause_s:
            self._ping()
        heard = super().receive(min(seconds, pause_s))
        # The oldest comes first.
        for rank, since in list(self._unanswered.items()):
            if time.monotonic() < since + self._timeout_s - pause_s:
                break
            del self._unanswered[rank]
            heard.append((rank, Lost.silent(rank)))
        return heard

    def dismiss(self) -> None:
        self.send(range(1, self._launcher.size), Dismiss())
        super().dismiss()

    def turn_to_files(self) -> None:
        self._ping(FILE_ALLOWANCE_S)
        # The next wait takes the allowance back.
        self._pinged_at = -math.inf

    def _ping(self, allowance_s: float = 0.0) -> None:
        self._pinged_at = time.monotonic()
        self._alarm.set(self._timeout_s + allowance_s + WAKE_MARGIN_S)
        self.send(range(1, self._launcher.size), Ping(self._timeout_s + allowance_s))
        for rank in self._ranks.values():
            self._unanswered.setdefault(rank, self._pinged_at)

    def _from_afar(self, channel: Channel, line: bytes | None) -> list[Heard]:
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
) -> Iterator[LeaderSite]:
    """Waits for the other ranks. When the block ends, they are told how, and end likewise."""
    with open_board() as board, closing(WakeUpAlarm()) as alarm:
        gathering = Gathering(launcher, board)
        alarm.set(timeout_s + WAKE_MARGIN_S)
        try:
            gathering.wait_for_all(timeout_s)
            yield LeaderSite(gathering, requests, alarm, timeout_s, verbose)
        except BaseException as error:
            _tell(board, gathering.callers, _ending(error))
            raise
        _tell(board, gathering.callers, End("complete"))


def _ending(error: BaseException) -> End:
    if isinstance(error, KeyboardInterrupt):
        return End("interrupted", str(error))
    if isinstance(error, UsageError):
        return End("refused", str(error))
    if isinstance(error, RunError):
        return End("failed", str(error), failure=error.failure)
    return End("failed", f"Rank 0 failed: {type(error).__name__}: {error}")


def _tell(board: Switchboard, channels: Sequence[Channel], end: End) -> None:
    line = ORDER.dump_json(replace(end, reason=encodable(end.reason)))
    for channel in channels:
        board.send(channel, line)
