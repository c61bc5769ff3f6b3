"""Logs in the layouts of nccl-tests and OSU, with chosen figures, for the tests and the targets."""

from __future__ import annotations

from collections.abc import Sequence

from commbench.core.collectives import COLLECTIVES, NCCL_TESTS_NAMES

SIZES = tuple(2**power for power in range(21, 31))
LATENCY_US = 20.0


def time_us(size_bytes: int, gb_s: float) -> float:
    return round(LATENCY_US + size_bytes / gb_s / 1e3, 2)


def nccl_log(
    collective: str = "allreduce",
    hosts: Sequence[str] = ("n1", "n1", "n2", "n2"),
    gb_s: float = 10.0,
    sizes: Sequence[int] = SIZES,
    layout: str = "named",
) -> str:
    """`layout` is named, unnamed, or old for the one with an error column.

    In place, each size takes a microsecond longer.
    """
    kind, ranks, is_old = COLLECTIVES[collective], len(hosts), layout == "old"
    op = "sum" if kind.reduces or (collective == "sendrecv" and not is_old) else "none"
    shared = {"type": "float", "redop": op, "root": "0" if kind.rooted else "-1"}
    if is_old:
        shared["redop"] = op.replace("none", "")
        wanted = {"redop": kind.reduces or collective == "alltoall", "root": kind.rooted}
        shared = {name: cell for name, cell in shared.items() if wanted.get(name, True)}
    lines = [
        "# nccl-tests version 2.17.6 nccl-headers=22807 nccl-library=22807",
        f"# Collective test starting: {NCCL_TESTS_NAMES[collective]}_perf",
    ] * (layout == "named")
    lines += [
        f"# nThread 1 nGpus 1 minBytes {sizes[0]} maxBytes {sizes[-1]} step: 2(factor) "
        "warmup iters: 5 iters: 20 validation: 1",
        "#",
        "# Using devices",
        *(
            f"#  Rank {n} Pid 7 on {host} device {n % 8} [0x1b] GPU X"
            for n, host in enumerate(hosts)
        ),
        "#        out-of-place      in-place",
        f"#  size count {' '.join(shared)}"
        + f" time algbw busbw {'error' if is_old else '#wrong'}" * 2,
        "#   (B) (elements)" + "  (us) (GB/s) (GB/s)" * 2,
    ]
    for size in sizes:
        line = f"{size:12} {size // 4 // (ranks if kind.sharded else 1):12}"
        line += "".join(f"{cell:>8}" for cell in shared.values())
        for in_place in (0, 1):
            spent_us = time_us(size, gb_s) + in_place
            rate = size / spent_us / 1e3
            check = "N/A" if in_place and collective in ("alltoall", "sendrecv") else "0"
            line += f" {spent_us:9.2f} {rate:7.2f} {rate * kind.bus_factor(ranks):7.2f}"
            line += f" {'5e-07' if is_old else check:>6}"
        lines.append(line)
    return "\n".join(
        [*lines, "# Out of bounds values : 0 OK", "# Avg bus bandwidth : 1.0", "#", ""]
    )


def osu_log(name: str = "Allgather", sizes: Sequence[int] = (4, 1024)) -> str:
    rows = (f"{size:<10}{time_us(size, 1.0):18.2f}{1000:12}" for size in sizes)
    heading = "# Size       Avg Latency(us)  Iterations"
    return "\n".join(["", f"# OSU MPI {name} Latency Test v7.0", heading, *rows, ""])
