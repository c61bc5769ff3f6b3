"""The emulated link: the kernel rate-limits this rank's real TCP connections to its peers."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from commbench.core.units import link_bit_s
from commbench.host.machine import set_pacing_rate
from commbench.worker.peers import Peers


@contextmanager
def on_link(link: str, peers: Peers) -> Iterator[None]:
    rate_bit_s = link_bit_s(link)
    if rate_bit_s is None:
        yield
        return
    # Under a launcher this includes the connection to torch's store, which is not timed.
    open_now = psutil.Process().net_connections("tcp")
    descriptors = [one.fd for one in open_now if one.status == psutil.CONN_ESTABLISHED]
    if peers.is_fully_connected and len(descriptors) < peers.size - 1:
        raise RuntimeError(
            f"cannot emulate {link}: found {len(descriptors)} TCP connections "
            f"to {peers.size - 1} other ranks"
        )
    _pace(descriptors, rate_bit_s)
    yield
    _pace(descriptors, None)


def _pace(descriptors: list[int], rate_bit_s: int | None) -> None:
    for descriptor in descriptors:
        with socket.socket(fileno=os.dup(descriptor)) as connection:
            set_pacing_rate(connection, rate_bit_s)
