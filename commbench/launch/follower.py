"""A launcher's rank other than 0: runs a worker on rank 0's commands, and forwards its events."""

import itertools
import socket
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from pydantic import ValidationError

from commbench.core.errors import ExplainedError, Failure, Interruption, RunError, UsageError
from commbench.core.models import model_spelling
from commbench.core.plan import Plan
from commbench.core.variables import PLANNED_VARIABLES
from commbench.host.topology import is_loopback
from commbench.launch.alarm import WakeUpAlarm
from commbench.launch.commands import COMMAND, Assign, Command, End, Ping, Start, Stop, StoreAddress
from commbench.launch.event_loop import Channel, EventLoop
from commbench.launch.events import EVENT, Crashed, Event, Hello, Lost, Pong, Signaled
from commbench.launch.launcher import Launcher
from commbench.launch.leader import WAKE_MARGIN_S
from commbench.launch.pool import RankEvent, WorkerPool, open_event_loop
from commbench.launch.rendezvous import describe_member, own_address
from commbench.planning.requests import Request

CONNECT_WAIT_S, RETRY_PAUSE_S = 2.0, 0.1
# Rank 0 has more information, so it gets time to report a timeout or a signal first.
TIMEOUT_MARGIN_S, SIGNAL_WAIT_S = 1.0, 3.0
# A launcher kills every rank when one exits with an error, and rank 0 may still be printing.
LINGER_S = 1.0


def follow(
    launcher: Launcher, requests: Sequence[Request], timeout_s: float, verbose: bool
) -> None:
    """Returns when the run is complete, and otherwise raises what rank 0 raised."""
    connection = _connect(launcher, timeout_s)
    with open_event_loop() as loop, closing(WakeUpAlarm()) as alarm:
        pool = _FollowerPool(loop, connection, launcher, requests, alarm, verbose)
        try:
            end = pool.serve(timeout_s)
        finally:
            pool.stop_workers()
        if end.outcome == "complete":
            return
        loop.shut_down()
        time.sleep(LINGER_S)
        is_duplicate = end.shown and (launcher.merges_output or not pool.has_own_console)
        if end.outcome == "interrupted":
            raise Interruption("" if is_duplicate else end.reason)
        is_refused = end.outcome == "refused"
        error = UsageError(end.reason) if is_refused else RunError(end.reason, failure=end.failure)
        error.is_duplicate = is_duplicate
        raise error


def _connect(launcher: Launcher, timeout_s: float) -> socket.socket:
    deadline = time.monotonic() + timeout_s
    for address in itertools.cycle(launcher.addresses):
        try:
            connection = socket.create_connection((address, launcher.port), CONNECT_WAIT_S)
            # Repeatedly connecting to a free local port can connect a socket to itself.
            if connection.getsockname() != connection.getpeername():
                return connection
            connection.close()
        except (OSError, UnicodeError) as error:
            if time.monotonic() >= deadline:
                raise _unreachable(launcher, address, error, timeout_s) from None
        time.sleep(RETRY_PAUSE_S)
    raise AssertionError("a launcher has an address")


def _unreachable(launcher: Launcher, address: str, error: Exception, timeout_s: float) -> RunError:
    host, hint = socket.gethostname(), ""
    try:
        if not launcher.loopback_only and is_loopback(socket.gethostbyname(address)):
            hint = f" On {host}, that address means loopback, which reaches no other host."
    except (OSError, UnicodeError):
        pass
    return _once_per_host(
        RunError(
            f"Timed out after {timeout_s:g} s while joining: rank {launcher.rank} on {host} cannot "
            f"reach rank 0 at {address}, port {launcher.port} "
            f"({getattr(error, 'strerror', None) or error}).{hint} Check that rank 0 started, and "
            f"its address: {launcher.setting('MASTER_ADDR')}",
            failure=Failure("unreachable", (0,)),
        ),
        launcher,
    )


def _once_per_host(error: RunError, launcher: Launcher) -> RunError:
    """Without rank 0, one rank per host prints the error."""
    error.is_duplicate = not (launcher.first_on_host or launcher.rank == 1)
    return error


class _FollowerPool(WorkerPool):
    def __init__(
        self,
        loop: EventLoop,
        connection: socket.socket,
        launcher: Launcher,
        requests: Sequence[Request],
        alarm: WakeUpAlarm,
        verbose: bool,
    ) -> None:
        super().__init__(loop, verbose, requests, launcher)
        self._launcher, self._requests, self._alarm = launcher, requests, alarm
        self._leader_address = str(connection.getpeername()[0])
        member = describe_member(own_address(connection))
        self.has_own_console = launcher.first_on_host and not member.interface_of(
            self._leader_address
        )
        self.admitted = False
        self._commands: list[Command | None] = []
        self._leader = loop.register(connection)
        shared = tuple(replace(request, actual_env={}) for request in requests)
        self._send(Hello(launcher.job, launcher.rank, launcher.size, member, shared))

    def serve(self, timeout_s: float) -> End:
        received_at, signaled_at, signal_name = time.monotonic(), float("inf"), ""
        while True:
            deadline = min(received_at + timeout_s + TIMEOUT_MARGIN_S, signaled_at + SIGNAL_WAIT_S)
            for _, event in self.receive(deadline - time.monotonic()):
                self._send(event)
                if isinstance(event, Signaled) and not signal_name:
                    signaled_at, signal_name = time.monotonic(), event.name
            commands, self._commands = self._commands, []
            for command in commands:
                if isinstance(command, End):
                    return command
                if command is None:
                    raise self._leader_lost(Lost.dead(0))
                if isinstance(command, Stop):
                    # Rank 0 is saving. If this rank exited, the launcher would kill it.
                    signaled_at = float("inf")
                if isinstance(command, Ping):
                    self.admitted, timeout_s = True, command.timeout_s
                    self._alarm.set(timeout_s + WAKE_MARGIN_S)
                self._execute(command)
                received_at = time.monotonic()
            if time.monotonic() >= signaled_at + SIGNAL_WAIT_S:
                return End("interrupted", f"Rank {self._rank} got {signal_name}.", shown=False)
            if time.monotonic() >= deadline and not commands:
                raise self._leader_lost(Lost.silent(0))

    def _execute(self, command: Command) -> None:
        if isinstance(command, Ping):
            self._send(Pong())
        elif isinstance(command, Stop):
            self.stop_workers()
        elif not self._is_authorized(command):
            self._send(Crashed("it was told to run what its own command does not name.", ""))
        elif isinstance(command, Start) and isinstance(command.store, StoreAddress):
            try:
                self.spawn(
                    replace(
                        command,
                        store=StoreAddress(self._leader_address, command.store.port),
                    )
                )
            except OSError as error:
                self._send(Crashed(f"it cannot start its worker: {error.strerror}.", ""))
        else:
            self.send(range(self._rank, self._rank + 1), command)

    def _is_authorized(self, command: Command) -> bool:
        """Variables and models can run code, so they must match this rank's own command line."""
        if isinstance(command, Start):
            asked = (request.env.items() for request in self._requests)
            planned = PLANNED_VARIABLES.items()
            return any(own <= command.env.items() <= own | planned for own in asked)
        if not isinstance(command, Assign):
            return True
        if not isinstance(command.task, Plan):
            return False
        given = (request.options.get("model") for request in self._requests)
        own = set(map(model_spelling, filter(None, given)))
        return {case.user_code for case in command.task.cases} <= {None, *own}

    def _leader_lost(self, lost: Lost) -> ExplainedError:
        # If rank 0 was only stopped, it reads this when it resumes.
        self._send(lost)
        launcher = self._launcher
        if not self.admitted:
            error = RunError(
                f"The process at {self._leader_address}, port {launcher.port}, is not a compatible "
                f"commbench rank 0. If the port is in use, choose another: "
                f"{launcher.setting('MASTER_PORT')}"
            )
        else:
            error = RunError(
                f"Rank 0 {lost.how}, as seen from rank {self._rank} on {socket.gethostname()}: "
                f"{lost.why}. Finished cases are in its result folder.",
                failure=Failure(lost.failure, (0,)),
            )
        return _once_per_host(error, launcher)

    def _send(self, event: Event) -> None:
        self._loop.send(self._leader, EVENT.dump_json(event))

    def _handle_remote(self, channel: Channel, line: bytes | None) -> list[RankEvent]:
        try:
            self._commands.append(None if line is None else COMMAND.validate_json(line))
        except ValidationError:
            return [(self._rank, Crashed("it cannot read rank 0; install the same commbench.", ""))]
        return []
