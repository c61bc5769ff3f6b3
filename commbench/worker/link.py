"""The emulated link: the kernel rate-limits this rank's real TCP connections to its peers."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import psutil

from commbench.core.units import link_bit_s
from commbench.host import private_network
from commbench.host.machine import set_pacing_rate
from commbench.worker.peers import Peers


@contextmanager
def on_link(link: str, peers: Peers, has_private_network: bool) -> Iterator[None]:
    """Outside a private network, each connection has the whole rate."""
    rate_bit_s = link_bit_s(link)
    if rate_bit_s is None:
        yield
        return
    # Under a launcher this includes the connection to torch's store, which is not timed.
    open_now = psutil.Process().net_connections("tcp")
    connections = [one for one in open_now if one.status == psutil.CONN_ESTABLISHED]
    if peers.is_fully_connected and len(connections) < peers.size - 1:
        raise RuntimeError(
            f"cannot emulate {link}: found {len(connections)} TCP connections "
            f"to {peers.size - 1} other ranks"
        )
    if has_private_network:
        ports = peers.gather([(one.laddr.port, one.raddr.port) for one in connections])
        with private_network.limited(ports, rate_bit_s) if ports else nullcontext():
            peers.all_gather(None)
            yield
            _drain(peers)
        peers.all_gather(None)
    else:
        _pace([one.fd for one in connections], rate_bit_s)
        yield
        _pace([one.fd for one in connections], None)


def _drain(peers: Peers) -> None:
    """Removing a queue drops its packets. Once rank 0 has heard from all, none are under way."""
    peers.gather(None)


def _pace(descriptors: list[int], rate_bit_s: int | None) -> None:
    for descriptor in descriptors:
        with socket.socket(fileno=os.dup(descriptor)) as connection:
            set_pacing_rate(connection, rate_bit_s)
