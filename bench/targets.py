"""Measures commbench against its targets, through the real command line. Exits 1 on a miss.

Needs the machine to itself. Arguments choose the parts whose names hold them.
"""

from __future__ import annotations

import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from math import inf
from pathlib import Path

import psutil
from answers import ANSWERS
from causes import CAUSES
from clusters import faults, host_link, quick_suite, shared_link
from gate import gate, slower_job, slower_run
from hangs import HANG_TARGETS
from large import large_results
from logs import absurd_inputs, many_logs, planted_faults, real_logs
from observing import COMMBENCH, TIMEOUT_S, Figure, observe, steal, stored_rows
from own_jobs import late_rank, tuned_scripts
from peers import harness_cost, mpi_peer, ring_gain, steadiness, time_to_answer
from predictions import PREDICTIONS
from published_pipelines import published_pipelines
from strategies import STRATEGIES
from traces import many_ranks, real_traces, todays_traces, trace_speed

from tuning import TUNINGS


def start_up(folder: Path) -> Iterator[Figure]:
    for command, code, most_s in (("--help", 0, 0.4), ("allreduce --sizes 1..1G:+1", 2, 1)):
        seconds = statistics.median(observe(command, folder, code).seconds for _ in range(9))
        yield Figure(command, seconds, "s", most=most_s)


def link_rates(folder: Path) -> Iterator[Figure]:
    sweep = "--sizes 16M..256M:x4 --chunks none --link 1gbit,2.5gbit --iters 20"
    observe(f"allreduce {sweep} --out link", folder)
    for row in stored_rows(folder / "link"):
        share = 8 * row["busbw_gb_s"] / float(row["link"].removesuffix("gbit"))
        name = f"busbw of {row['size_bytes'] >> 20} MiB over emulated {row['link']}"
        yield Figure(name, 100 * share, "%", 97, 103, steal(row))


def main_commands(folder: Path) -> Iterator[Figure]:
    limits_s = {"allreduce --sizes 1M..256M": 45, "ddp-step --model 60m": 240, "plot results/": 6}
    for command, most_s in limits_s.items():
        observed = observe(command, folder)
        yield Figure(command, observed.seconds, "s", most=most_s)
        yield Figure("  first progress", observed.first_progress_s, "s", most=5)
        yield Figure("  largest process", observed.peak_gb, "GB", most=3)


def overlap(folder: Path) -> Iterator[Figure]:
    # The default run's 7 or 8 rounds leave a median uncertain by more than the targets' margin.
    observe("ddp-step --model 60m --link 2.5gbit --iters 20 --out overlap", folder)
    rows = stored_rows(folder / "overlap")
    (best,) = (row for row in rows if row["best"])
    (single,) = (row for row in rows if row["buckets"] == 1)
    for name, row, least, most in (
        ("best cap", best, 35, inf),
        ("single bucket", single, -inf, 15),
    ):
        remark = (
            f"cap {row['bucket_cap_mb'] or 'default'}, "
            f"interval {row['overlap_lo']:.0%} to {row['overlap_hi']:.0%}, {steal(row)}"
        )
        yield Figure(
            f"60m at 2.5gbit: overlap, {name}", 100 * row["overlap"], "%", least, most, remark
        )


def endings(folder: Path) -> Iterator[Figure]:
    command = [COMMBENCH, "allreduce", "--out", "ended"]
    for name in ("Ctrl-C", "a rank's death"):
        with subprocess.Popen(
            command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        ) as process:
            assert process.stderr is not None
            next(line for line in process.stderr if b"measuring" in line)
            ranks = psutil.Process(process.pid).children()
            started = time.monotonic()
            if name == "Ctrl-C":
                process.send_signal(signal.SIGINT)
            else:
                ranks[-1].kill()
            process.communicate(timeout=TIMEOUT_S)
            psutil.wait_procs(ranks, timeout=TIMEOUT_S)
            yield Figure(f"all ended after {name}", time.monotonic() - started, "s", most=5)


def main(wanted: list[str]) -> int:
    basics = (start_up, link_rates, main_commands, overlap, endings, host_link, faults, quick_suite)
    trust = (
        shared_link,
        harness_cost,
        mpi_peer,
        steadiness,
        time_to_answer,
        ring_gain,
        large_results,
        gate,
    )
    logs = (many_logs, real_logs, planted_faults, absurd_inputs)
    others = (slower_run, slower_job, *logs, real_traces, trace_speed, late_rank, tuned_scripts)
    of_jobs = (todays_traces, many_ranks, published_pipelines, *CAUSES, *HANG_TARGETS)
    parts = {
        measure.__name__: measure
        for measure in (*basics, *ANSWERS, *trust, *STRATEGIES, *others, *of_jobs, *PREDICTIONS)
    } | TUNINGS
    chosen = [name for name in parts if not wanted or any(word in name for word in wanted)]
    if not chosen:
        sys.exit(f"No such part. Choose from {', '.join(parts)}.")
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        for name in chosen:
            for figure in parts[name](Path(folder)):
                print(figure, flush=True)
                missed += not figure.met
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
