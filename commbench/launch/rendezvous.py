"""The rendezvous of a launcher's job: each rank describes itself, and rank 0 checks them."""

import contextlib
import errno
import os
import socket
import time
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

import psutil
from pydantic import ValidationError

from commbench.core.errors import Failure, Interruption, RunError, UsageError
from commbench.core.version import __version__
from commbench.host.machine import allow_many_files, allowed_cores, probe_machine, visible_gpus
from commbench.host.topology import INTERFACE_VARIABLE, Member
from commbench.launch.commands import COMMAND, End, Ping
from commbench.launch.event_loop import Channel, EventLoop
from commbench.launch.events import EVENT, Hello, Signaled
from commbench.launch.launcher import LOOPBACK, Launcher
from commbench.launch.pool import TICK_S
from commbench.text.wording import few, rank_list

ACCEPT_EVERY_S = 0.02
# A client that sends more than this before its Hello is not a rank.
MAX_HELLO_BYTES = 1 << 24
# Control messages travel in small packets, so that they pass a link with a wrong MTU.
SEGMENT_BYTES = 1024


def listen(launcher: Launcher, port: int) -> socket.socket:
    # On all addresses, because MASTER_ADDR may resolve to loopback on rank 0's own host.
    backlog = max(launcher.size, 128)
    if launcher.loopback_only:
        return socket.create_server((LOOPBACK, port), backlog=backlog)
    is_dual = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual else socket.AF_INET
    server = socket.create_server(
        ("", port), family=family, backlog=backlog, dualstack_ipv6=is_dual
    )
    # Both ends of each connection then keep to it.
    with contextlib.suppress(OSError):
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, SEGMENT_BYTES)
    return server


@dataclass
class Rendezvous:
    launcher: Launcher
    loop: EventLoop
    # From every rank but 0.
    hellos: dict[int, Hello] = field(default_factory=dict)
    ranks: dict[Channel, int] = field(default_factory=dict)
    # Every client that has connected, and must be told how the run ends.
    clients: list[Channel] = field(default_factory=list)
    unreadable: int = 0

    def wait_for_all(self, timeout_s: float) -> None:
        allow_many_files()
        deadline, pinged_at = time.monotonic() + timeout_s, time.monotonic()
        ping = COMMAND.dump_json(Ping(timeout_s))
        with self._listen() as listener:
            while len(self.hellos) < self.launcher.size - 1:
                if self.loop.signals:
                    raise Interruption(f"Rank 0 got {self.loop.signals.pop()} while joining.")
                if time.monotonic() > deadline:
                    raise self._timeout_error(timeout_s)
                with contextlib.suppress(BlockingIOError, ConnectionAbortedError):
                    while True:
                        self.clients.append(self.loop.register(listener.accept()[0]))
                for channel, line in self.loop.wait(ACCEPT_EVERY_S):
                    self._handle(channel, line)
                for channel in self.clients:
                    if len(channel.unread) > MAX_HELLO_BYTES:
                        self.loop.unregister(channel)
                if time.monotonic() > pinged_at + TICK_S / 2:
                    pinged_at = time.monotonic()
                    for channel in self.ranks:
                        self.loop.send(channel, ping)
        for client in set(self.clients) - set(self.ranks):
            self.loop.unregister(client)

    def _listen(self) -> socket.socket:
        port = self.launcher.port
        try:
            listener = listen(self.launcher, port)
        except OSError as error:
            cause = "is in use" if error.errno == errno.EADDRINUSE else f"fails ({error.strerror})"
            raise UsageError(
                f"Port {port}, where rank 0 waits for the others, {cause} on "
                f"{socket.gethostname()}. Choose another: {self.launcher.setting('MASTER_PORT')}"
            ) from None
        listener.setblocking(False)
        return listener

    def _handle(self, channel: Channel, line: bytes | None) -> None:
        rank = self.ranks.get(channel)
        if line is None:
            if rank is not None:
                host = self.hellos[rank].member.host
                raise RunError(
                    f"Rank {rank} on {host} died while joining: its connection closed.",
                    failure=Failure("died", (rank,), (host,)),
                )
            return
        try:
            event = EVENT.validate_json(line)
        except ValidationError:
            self.unreadable += line.startswith(b'{"job"')
            self._reject(channel, "This commbench differs from rank 0's. Install the same.")
            return
        if isinstance(event, Hello):
            self._admit(channel, event)
        elif isinstance(event, Signaled) and rank is not None:
            raise Interruption(f"Rank {rank} got {event.name} while joining.")

    def _admit(self, channel: Channel, hello: Hello) -> None:
        launcher = self.launcher
        if hello.job != launcher.job:
            fix = launcher.setting("MASTER_PORT")
            self._reject(
                channel, f"Port {launcher.port} is in use by another job. Choose another: {fix}"
            )
            return
        if hello.size != launcher.size:
            raise UsageError(
                f"Rank 0 counts {launcher.size} ranks, but rank {hello.rank} on "
                f"{hello.member.host} counts {hello.size}. Launch every host with the same counts."
            )
        if hello.rank in self.hellos or not 0 < hello.rank < launcher.size:
            raise UsageError(
                f"Two processes are rank {hello.rank}, one of them on {hello.member.host}. Give "
                "each host its own node rank, and each job its own port."
            )
        self.hellos[hello.rank], self.ranks[channel] = hello, hello.rank

    def _reject(self, channel: Channel, reason: str) -> None:
        self.loop.send(channel, COMMAND.dump_json(End("refused", reason, shown=False)))
        self.loop.unregister(channel)

    def _timeout_error(self, timeout_s: float) -> RunError:
        launcher = self.launcher
        missing = set(range(1, launcher.size)) - set(self.hellos)
        advice = (
            f"Check that every host started the command, and can reach rank 0 on "
            f"{socket.gethostname()} at {launcher.addresses[0]}, port {launcher.port} "
            f"({launcher.setting('MASTER_ADDR')} sets the address)."
        )
        if self.hellos:
            joined = few((self.hellos[rank].member.host for rank in sorted(self.hellos)), 8)
            advice += f" Ranks on {joined} did reach it."
        if self.unreadable:
            advice = f"{self.unreadable} connected with a different commbench. Install the same."
        return RunError(
            f"Timed out after {timeout_s:g} s while joining: {rank_list(missing)} of "
            f"{launcher.size} never joined. {advice}",
            failure=Failure("unreachable", tuple(sorted(missing))),
        )


def describe_member(used_address: str) -> Member:
    host = socket.gethostname()
    kernel, network, named_address, versions = host, "", None, {"commbench": __version__}
    with contextlib.suppress(OSError):
        kernel = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        network = str(Path("/proc/self/ns/net").readlink())
    with contextlib.suppress(OSError, UnicodeError):
        named_address = str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
    with contextlib.suppress(metadata.PackageNotFoundError):
        versions["torch"] = metadata.version("torch")
    return Member(
        host=host,
        machine=probe_machine(),
        kernel=kernel,
        network=network,
        cores=allowed_cores(),
        gpus=visible_gpus().found,
        interfaces=_interfaces(),
        named_address=named_address,
        used_address=used_address,
        requested_interface=os.environ.get(INTERFACE_VARIABLE) or None,
        versions=versions,
    )


def _interfaces() -> dict[str, tuple[str, ...]]:
    families = (socket.AF_INET, socket.AF_INET6)
    found = {
        name: tuple(one.address.partition("%")[0] for one in addresses if one.family in families)
        for name, addresses in psutil.net_if_addrs().items()
    }
    return {name: addresses for name, addresses in found.items() if addresses}


def own_address(connection: socket.socket) -> str:
    return str(connection.getsockname()[0]).removeprefix("::ffff:")
