"""The targets of the parallelism strategies, and a parameter server vs. all-reduce."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import psutil
from clusters import running
from hosts import by_hand, hosts_on_a_bridge
from observing import TIMEOUT_S, Figure, measured_rows, observe, steal, stored_rows

# Little compute for its 17 MiB of gradients, so that eight ranks fit on two cores.
SMALL_STEP = "--model gpt:layers=4,hidden=256,heads=4,vocab=2048,positions=512 --seq 16 --iters 6"
HOST_RATE = "250mbit"


def strategy_defaults(folder: Path) -> Iterator[Figure]:
    for command in ("fsdp-step", "3d-step", "ps-step", "embedding-step"):
        yield Figure(command, observe(command, folder).seconds, "s", most=120)


def strategy_memory(folder: Path) -> Iterator[Figure]:
    step = "--model 60m --optimizer adam --link native --iters 1 --warmup 0"
    (ddp,) = measured_rows(f"ddp-step --chunks default {step}", folder)
    (fsdp,) = measured_rows(f"fsdp-step --layers-per-group 1 {step}", folder)
    ours, theirs = (row["peak_memory_bytes"] / 2**20 for row in (fsdp, ddp))
    remark = f"{ours:.0f} vs. {theirs:.0f} MiB"
    yield Figure("60m, Adam: FSDP's memory over DDP's", 100 * ours / theirs, "%", 0, 75, remark)


def strategy_bubble(folder: Path) -> Iterator[Figure]:
    # With a small vocabulary the output layer costs nothing, so the stages are equal.
    command = "3d-step --model gpt:vocab=64 --pp 2 --microbatches 2,4 --iters 10"
    rows = {(row["microbatches"], row["schedule"]): row for row in measured_rows(command, folder)}
    for (count, schedule), row in rows.items():
        theory = row["bubble_theory"]
        name = f"bubble, {schedule}, {count} microbatches"
        yield Figure(name, row["bubble"], "", theory - 0.1, theory + 0.1, steal(row))
        if schedule == "interleaved":
            yield Figure("  over 1f1b's", row["bubble"] / rows[count, "1f1b"]["bubble"], "", most=1)


def strategy_servers(folder: Path) -> Iterator[Figure]:
    """Four workers. Each layout gives its ranks' hosts."""
    layouts = {
        "all-reduce": ("ddp-step --chunks 1M", [0, 1, 2, 3]),
        "1 server": ("ps-step --chunks 1M", [0, 1, 2, 3, 4]),
        "2 servers": ("ps-step --chunks 1M --servers 2", range(6)),
        "4 servers": ("ps-step --chunks 1M --servers 4", range(8)),
        "2 workers per host, 1 server": ("ps-step --chunks 1M", [0, 0, 1, 1, 2]),
        "2 workers per host, summed": ("ps-step --chunks 1M --host-sum", [0, 0, 1, 1, 2]),
    }
    with hosts_on_a_bridge(8, HOST_RATE, folder) as hosts:
        for number, (name, (command, places)) in enumerate(layouts.items()):
            out = folder / f"servers-{number}"
            words = f"{command} {SMALL_STEP} --out {out}".split()
            commands = by_hand([hosts[place] for place in places], *words)
            with running(commands, folder) as processes:
                psutil.wait_procs(processes, TIMEOUT_S)
            (row,) = stored_rows(out)
            remark = f"the busiest rank sends {row['sent_bytes'] / 2**20:.1f} MiB, {steal(row)}"
            yield Figure(f"{HOST_RATE} hosts, {name}", row["time_s"], "s", remark=remark)
    (row,) = measured_rows(f"ps-step --chunks 1M {SMALL_STEP} --ranks 5 --link {HOST_RATE}", folder)
    yield Figure(f"--link {HOST_RATE}, 1 server", row["time_s"], "s")


STRATEGIES = (strategy_defaults, strategy_memory, strategy_bubble, strategy_servers)
