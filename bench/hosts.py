"""Separate hosts on one machine: namespaces joined by a bridge. Needs no root, and leaves nothing.

Each host has its own name, network, clock and /etc/hosts, and a link of a fixed rate each way.
"""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

# ip and tc are outside an ordinary user's path.
_PATH = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"
_NAMESPACES = ("--net", "--uts", "--mount", "--time")
SET_UP_TIMEOUT_S = 30


class NoHostsError(Exception):
    """This machine cannot make them. The message says why."""


@dataclass(frozen=True)
class Host:
    name: str
    address: str
    # The process that keeps its namespaces alive.
    pid: int
    switch: Host | None = None

    def command(self, *words: object) -> list[str]:
        """`words`, to be run on this host, in the caller's working folder."""
        return [*self.entrance("--user", "--preserve-credentials"), *map(str, words)]

    def entrance(self, *flags: str) -> list[str]:
        return ["nsenter", f"--target={self.pid}", "--wd=.", *_NAMESPACES, *flags]

    def shell(self, script: str) -> None:
        _run(self.command("sh", "-ec", script))

    def set_rate(self, rate: str) -> None:
        assert self.switch is not None
        for end, device in ((self, "eth0"), (self.switch, self.name)):
            end.shell(
                f"tc qdisc replace dev {device} root tbf rate {rate} burst 512kb latency 100ms"
            )


@contextmanager
def hosts_on_a_bridge(count: int, rate: str, folder: Path) -> Iterator[list[Host]]:
    for program in ("unshare", "nsenter", "ip", "tc"):
        if not shutil.which(program, path=_PATH):
            raise NoHostsError(f"{program} is not installed")
    with ExitStack() as stack:
        pid = stack.enter_context(_holder(["unshare", "--map-root-user", *_NAMESPACES]))
        switch = Host("switch", "", pid)
        switch.shell("ip link add bridge0 type bridge; ip link set bridge0 up")
        hosts = []
        for index in range(count):
            own = switch.command("unshare", *_NAMESPACES, f"--monotonic={1000 * index}")
            pid = stack.enter_context(_holder(own))
            hosts.append(Host(f"node{index}", f"10.9.0.{index + 1}", pid, switch))
        for host in hosts:
            _connect(host, switch)
            host.set_rate(rate)
            _name(host, hosts, folder)
        yield hosts


def _connect(host: Host, switch: Host) -> None:
    # Large frames keep the headers under 1% of the rate.
    switch.shell(
        f"ip link add {host.name} mtu 9000 type veth peer name eth0 mtu 9000 netns {host.pid};"
        f"ip link set {host.name} master bridge0 up"
    )
    host.shell(f"ip address add {host.address}/24 dev eth0; ip link set eth0 up; ip link set lo up")


def _name(host: Host, hosts: list[Host], folder: Path) -> None:
    """As on Debian, a host's own name means loopback to it."""
    names = folder / f"{host.name}.hosts"
    lines = (f"{'127.0.1.1' if one is host else one.address} {one.name}\n" for one in hosts)
    names.write_text("127.0.0.1 localhost\n" + "".join(lines))
    host.shell(f"hostname {host.name}; mount --bind {shlex.quote(str(names))} /etc/hosts")


def torchrun(hosts: list[Host], index: int, ranks_per_host: int, *words: object) -> list[str]:
    """The command for one of the hosts."""
    return hosts[index].command(
        *(sys.executable, "-m", "torch.distributed.run", "--nnodes", len(hosts)),
        *("--nproc-per-node", ranks_per_host, "--node-rank", index, "--master-addr", hosts[0].name),
        *("-m", "commbench", *words),
    )


def by_hand(hosts: list[Host], *words: object) -> list[list[str]]:
    """A command for each rank, on that rank's host, with no launcher."""
    meeting = f"WORLD_SIZE={len(hosts)}", f"MASTER_ADDR={hosts[0].name}", "MASTER_PORT=29500"
    program = sys.executable, "-P", "-m", "commbench"
    return [
        host.command("env", f"RANK={rank}", *meeting, *program, *words)
        for rank, host in enumerate(hosts)
    ]


def mpirun(hosts: list[Host], ranks_per_host: int, folder: Path, *words: object) -> list[str]:
    """Open MPI on the first host. It reaches the others through a stand-in for ssh."""
    agent = folder / "enter-host"
    cases = (f'{one.name}) shift; exec {shlex.join(one.entrance())} sh -c "$*";;' for one in hosts)
    agent.write_text(f'#!/bin/sh\ncase "$1" in {" ".join(cases)} esac\n')
    agent.chmod(0o755)
    slots = ",".join(f"{host.name}:{ranks_per_host}" for host in hosts)
    return hosts[0].command(
        *("mpirun", "--allow-run-as-root", "--mca", "plm_rsh_agent", agent, "--host", slots),
        # The hosts share this machine's cores, which each would give out from the first on.
        *("--bind-to", "none", "--mca", "rtc", "^hwloc"),
        *(sys.executable, "-P", "-m", "commbench", *words),
    )


@contextmanager
def _holder(unshare: list[str]) -> Iterator[int]:
    """Lives until its input closes, so it ends with this process however that ends."""
    # A new clock holds for the children of whoever asked for it.
    script = 'sh -c "echo \\$\\$; exec cat"; true'
    with subprocess.Popen(
        [*unshare, "sh", "-c", script],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        assert process.stdout is not None
        if not (line := process.stdout.readline().strip()).isdecimal():
            raise NoHostsError(line)
        yield int(line)


def _run(command: list[str]) -> None:
    environment = os.environ | {"PATH": _PATH}
    done = subprocess.run(
        command, capture_output=True, text=True, env=environment, timeout=SET_UP_TIMEOUT_S
    )
    if done.returncode:
        raise NoHostsError(done.stderr.strip())
