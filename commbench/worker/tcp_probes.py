"""Tests plain TCP between all hosts, on Gloo's interface. One broken link hangs Gloo's setup."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from typing import Any

import psutil

from commbench.core.errors import LARGE_LOST, NO_CONNECTION, FailureKind
from commbench.core.grouping import ranks_by
from commbench.host.topology import INTERFACE_VARIABLE

SMALL_BYTES = 8
ATTEMPTS = 2


@dataclass(frozen=True)
class FailedProbe:
    kind: FailureKind
    # The interface that was to be reached, and the system's message.
    interface: str
    error: str


def failed_probes(
    rank: int, host: str, all_gather: Callable[[Any], list[Any]], wait_s: float
) -> dict[tuple[int, int], FailedProbe]:
    """Every rank calls this. The keys are a rank, and another that it fails to reach."""
    interface = os.environ.get(INTERFACE_VARIABLE, "").partition(",")[0]
    with contextlib.ExitStack() as stack:
        address = _start_echo(interface, stack)
        listeners = all_gather((host, interface, address))
        # One rank probes for all that share its interface.
        sharing = {own[0]: own for own in ranks_by([tuple(one[:2]) for one in listeners]).values()}
        targets = [n for n in sharing if listeners[n][0] != host and listeners[n][2]]
        targets = targets if rank in sharing else []
        # A probe counts only if it fails again, once the traffic of the others is over.
        for _ in range(ATTEMPTS):
            with ThreadPoolExecutor(len(targets) or 1) as pool:
                outcomes = pool.map(lambda n: _probe(listeners[n][2], wait_s), targets)
                own = {n: one for n, one in zip(targets, outcomes, strict=True) if one}
            targets, by_rank = list(own), all_gather(list(own.items()))
    return {
        ranks: FailedProbe(kind, listeners[target][1], error)
        for source, of_rank in enumerate(by_rank)
        for target, (kind, error) in of_rank
        for ranks in product(sharing[source], sharing[target])
    }


def _start_echo(interface: str, stack: contextlib.ExitStack) -> tuple[str, int] | None:
    """Listens where Gloo will. None if other hosts cannot be told that address."""
    addresses = psutil.net_if_addrs().get(interface, ())
    own = next((one for one in addresses if one.family in (socket.AF_INET, socket.AF_INET6)), None)
    if own is None or "%" in own.address:
        return None
    listener = socket.create_server((own.address, 0), family=own.family, backlog=socket.SOMAXCONN)
    stack.enter_context(listener)
    stack.callback(_stop_accepting, listener)
    threading.Thread(target=_accept, args=[listener], daemon=True).start()
    return own.address, listener.getsockname()[1]


def _stop_accepting(listener: socket.socket) -> None:
    with contextlib.suppress(OSError):
        listener.shutdown(socket.SHUT_RDWR)


def _accept(listener: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while True:
            threading.Thread(target=_echo, args=[listener.accept()[0]], daemon=True).start()


def _echo(connection: socket.socket) -> None:
    with contextlib.suppress(OSError), connection:
        while data := connection.recv(1 << 16):
            connection.sendall(data)


def _probe(address: tuple[str, int], wait_s: float) -> tuple[FailureKind, str] | None:
    """The kernel accepts connections even on a busy host, so no reply at all proves nothing."""
    try:
        with socket.create_connection(address, wait_s) as connection:
            if not _is_echoed(connection, SMALL_BYTES):
                return None
            # Exactly one full packet. Virtual switches pass longer messages without splitting them.
            if _is_echoed(connection, connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG)):
                return None
        # The host may have stalled in between.
        with socket.create_connection(address, wait_s) as connection:
            return (LARGE_LOST, "") if _is_echoed(connection, SMALL_BYTES) else None
    except OSError as error:
        return NO_CONNECTION, error.strerror or f"no reply in {wait_s:g} s"


def _is_echoed(connection: socket.socket, size_bytes: int) -> bool:
    with contextlib.suppress(OSError), connection.makefile("rb") as incoming:
        connection.sendall(bytes(size_bytes))
        return len(incoming.read(size_bytes)) == size_bytes
    return False
