"""A network namespace for local ranks, in which the kernel limits each rank as a network card does.

Packets queue twice: by their sender on `lo`, and then by their receiver on an `ifb` device. Run as
a program, this prints why the machine cannot do that, if it cannot.
"""

import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

# A TCP connection's local and remote port.
Ports = tuple[int, int]

_CLONE_NEWUSER, _CLONE_NEWNET, _ETH_P_IP = 0x10000000, 0x40000000, 0x0800
# The handles of tc: the HTB, whose classes count up from it, and the ingress.
_ROOT, _INGRESS = 0x10000, 0xFFFF0000
_LOOPBACK, _RECEIVING = 1, "receiving"
# Makes up for a late timer. A larger one would let more of each message pass unlimited.
_BURST_BYTES = 32 * 1024
# Long enough that no packet is dropped, which would stall its connection.
_QUEUE_PACKETS = 32_000
# IP packets of 32 to 63 bytes, which would otherwise wait behind the data. One of more than 64 KiB
# has a length of 0.
_IS_ACKNOWLEDGMENT = "0x20/0x0000ffe0+0"
PROBE_TIMEOUT_S = 20


def enter() -> None:
    """The process must have a single thread. It and its children then reach no other host."""
    from pyroute2 import IPRoute

    libc, user, group = ctypes.CDLL(None, use_errno=True), os.geteuid(), os.getegid()
    if libc.unshare(_CLONE_NEWNET) != 0:
        if libc.unshare(_CLONE_NEWUSER | _CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        maps = {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}
        for name, text in maps.items():
            Path("/proc/self", name).write_text(text, encoding="ascii")
    # A model's files are in the cache by now, and looking for newer ones would only time out.
    os.environ["HF_HUB_OFFLINE"] = "1"
    with IPRoute() as ip:
        ip.link("set", index=_LOOPBACK, state="up", txqlen=_QUEUE_PACKETS)


@contextmanager
def limited(connections: Sequence[Sequence[Ports]], rate_bit_s: int) -> Iterator[None]:
    """Limits what each rank sends on all its `connections` together, and what it receives."""
    from pyroute2 import IPRoute

    with IPRoute() as ip:
        ip.link("add", ifname=_RECEIVING, kind="ifb", txqlen=_QUEUE_PACKETS, state="up")
        (receiving,) = ip.link_lookup(ifname=_RECEIVING)

        def route(device: int, key: str, target: int, prio: int, **more: object) -> None:
            settings = {"parent": _ROOT, "protocol": _ETH_P_IP, "prio": prio} | more
            ip.tc("add-filter", "u32", device, keys=[key], target=target, **settings)

        for device in (_LOOPBACK, receiving):
            ip.tc("add", "htb", device, _ROOT, default=0)
            route(device, _IS_ACKNOWLEDGMENT, _ROOT, 1)
            for number, own in enumerate(connections, start=1):
                ip.tc(
                    *("add-class", "htb", device, _ROOT + number),
                    parent=_ROOT,
                    rate=rate_bit_s // 8,
                    burst=_BURST_BYTES,
                    cburst=_BURST_BYTES,
                    quantum=_BURST_BYTES,
                )
                for ports in own:
                    source, destination = ports if device == _LOOPBACK else ports[::-1]
                    key = f"{source << 16 | destination:#x}/0xffffffff+20"
                    route(device, key, _ROOT + number, 1 + number)
        ip.tc("add", "ingress", _LOOPBACK, _INGRESS)
        redirect = {"direction": "egress", "action": "redirect", "ifindex": receiving}
        route(
            _LOOPBACK, "0x0/0x0+0", _ROOT, 1, parent=_INGRESS, action={"kind": "mirred"} | redirect
        )
    yield
    with IPRoute() as ip:
        ip.tc("del", "ingress", _LOOPBACK, _INGRESS)
        ip.tc("del", "htb", _LOOPBACK, _ROOT)
        ip.link("del", index=receiving)


@cache
def obstacle() -> str | None:
    command = [sys.executable, "-P", __file__]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=PROBE_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return "making a network namespace timed out"
    last_error = done.stderr.strip().rpartition("\n")[2]
    return done.stdout.strip() or (last_error if done.returncode else None)


def _probe() -> None:
    from pyroute2 import NetlinkError

    try:
        enter()
        with limited([[(1, 2)]], 10**9):
            pass
    except NetlinkError as error:
        modules = "ifb, sch_htb, sch_ingress, cls_u32 and act_mirred"
        print(f"tc failed ({os.strerror(error.code)}); it needs the kernel's {modules}")
    except OSError as error:
        print(f"this user cannot make a network namespace ({error.strerror})")


if __name__ == "__main__":
    _probe()
