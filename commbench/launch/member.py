"""Finds out what a launcher's rank tells rank 0 about itself, without importing torch."""

from __future__ import annotations

import contextlib
import os
import socket
from importlib import metadata
from pathlib import Path

import psutil

from commbench.core.device import gpu_ids
from commbench.core.machine import allowed_cores, probe_machine
from commbench.core.roster import INTERFACE_VARIABLE, Member
from commbench.core.version import __version__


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
        gpu_ids=gpu_ids(),
        interfaces=_interfaces(),
        named_address=named_address,
        used_address=used_address,
        asked_interface=os.environ.get(INTERFACE_VARIABLE) or None,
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
