"""The targets across hosts: a link's real rate, and how soon each fault ends every rank."""

from __future__ import annotations

import contextlib
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
from hosts import Host, by_hand, hosts_on_a_bridge, mpirun, torchrun
from observing import COMMBENCH, TIMEOUT_S, Figure, observe, steal, stored_rows

HANG_TIMEOUT_S = 10
_QUIET = subprocess.DEVNULL

# Takes the hosts, and the process that was started on each.
Fault = Callable[[list[Host], list[psutil.Process]], object]


def host_link(folder: Path) -> Iterator[Figure]:
    command = "allreduce --sizes 16M,64M --chunks none --iters 20 --expect 1gbit --out"
    sweep = command.split()
    with hosts_on_a_bridge(2, "1gbit", folder) as hosts:
        launches = {
            "torchrun": [torchrun(hosts, index, 1, *sweep, "torchrun") for index in range(2)],
            "mpirun": [mpirun(hosts, 1, folder, *sweep, "mpirun")],
        }
        for name, commands in launches.items():
            with running(commands, folder) as processes:
                psutil.wait_procs(processes, TIMEOUT_S)
            for row in stored_rows(folder / name):
                subject = f"1gbit host link, {name}, {row['size_bytes'] >> 20} MiB"
                yield Figure(subject, 100 * row["expect_share"], "%", 97, 103, steal(row))


def shared_link(folder: Path) -> Iterator[Figure]:
    """On four ranks, whose connections must share each rank's link."""
    for name, least in (("alltoall", 85), ("allreduce", 97)):
        sweep = "--ranks 4 --link 1gbit --sizes 64M --chunks 1M,none --iters 8"
        observe(f"{name} {sweep} --out {name}", folder)
        for row in stored_rows(folder / name):
            subject = f"{name} on 4 ranks / emulated rate, {row['variant']}"
            yield Figure(subject, 800 * row["busbw_gb_s"], "%", least, 103, steal(row))
    commands = {
        "alltoall --sizes 64M --chunks none --iters 12": 4,
        "ps-step --model gpt:layers=4,hidden=256,heads=4 --servers 1 --chunks 4M --iters 6": 5,
    }
    for command, ranks in commands.items():
        observe(f"{command} --ranks {ranks} --link 1gbit --out emulated-{ranks}", folder)
        words = *command.split(), "--link", "native", "--out", f"real-{ranks}"
        with (
            hosts_on_a_bridge(ranks, "1gbit", folder) as hosts,
            running(by_hand(hosts, *words), folder) as processes,
        ):
            psutil.wait_procs(processes, TIMEOUT_S)
        (emulated,), (real,) = (stored_rows(folder / f"{n}-{ranks}") for n in ("emulated", "real"))
        name = f"{command.split()[0]}'s time vs. that between rate-limited hosts"
        error = 100 * (emulated["time_s"] / real["time_s"] - 1)
        yield Figure(name, error, "%", -15, 15, f"{real['time_s']:.2f} s")


def faults(folder: Path) -> Iterator[Figure]:
    """With no launcher, so that nothing but commbench ends the ranks."""
    hang_s = HANG_TIMEOUT_S + 5
    kinds: dict[str, tuple[Fault, float]] = {
        "rank 1's worker killed": (lambda _, ranks: ranks[1].children()[0].kill(), 5),
        "rank 1 killed": (lambda _, ranks: ranks[1].kill(), 5),
        "rank 0 killed": (lambda _, ranks: ranks[0].kill(), 5),
        "SIGTERM to rank 1": (lambda _, ranks: ranks[1].terminate(), 5),
        "rank 1's worker stopped": (lambda _, ranks: ranks[1].children()[0].suspend(), hang_s),
        "rank 1 stopped": (lambda _, ranks: ranks[1].suspend(), hang_s),
        "rank 0 stopped": (lambda _, ranks: ranks[0].suspend(), hang_s),
        "the link cut": (lambda hosts, _: hosts[1].shell("ip link set eth0 down"), hang_s),
    }
    endless = f"allreduce --sizes 8,16M --chunks none --iters 2000 --timeout {HANG_TIMEOUT_S}"
    for number, (name, (fault, most_s)) in enumerate(kinds.items()):
        out = folder / f"fault-{number}"
        with hosts_on_a_bridge(2, "1gbit", folder) as hosts:
            commands = by_hand(hosts, *endless.split(), "--out", out)
            with running(commands, folder) as ranks:
                while not any(path.read_text().count("\n") > 1 for path in out.glob("*.journal")):
                    if psutil.wait_procs(ranks, 1)[0]:
                        raise SystemExit(f"{endless} ended before its fault.")
                family = [*ranks, *(child for rank in ranks for child in rank.children())]
                started = time.monotonic()
                fault(hosts, ranks)
                psutil.wait_procs(family, 10 * most_s)
                yield Figure(f"all ended: {name}", time.monotonic() - started, "s", most=most_s)
    started = time.monotonic()
    alone = ["env", "RANK=0", "WORLD_SIZE=2", "MASTER_ADDR=localhost", "MASTER_PORT=29500"]
    with running([[*alone, COMMBENCH, *endless.split()]], folder) as ranks:
        psutil.wait_procs(ranks, TIMEOUT_S)
    yield Figure("all ended: rank 1 never joined", time.monotonic() - started, "s", most=hang_s)


def quick_suite(folder: Path) -> Iterator[Figure]:
    yield Figure("run quick", observe("run quick --out quick", folder).seconds, "s", most=60)


@contextlib.contextmanager
def running(commands: list[list[str]], folder: Path) -> Iterator[list[psutil.Process]]:
    processes = [
        subprocess.Popen(one, cwd=folder, stdout=_QUIET, stderr=_QUIET) for one in commands
    ]
    try:
        yield [psutil.Process(process.pid) for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()
