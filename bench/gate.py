"""How often `compare` raises a false alarm, and how often it misses a slowdown."""

from __future__ import annotations

import json
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from math import inf
from pathlib import Path

from observing import COMMBENCH, TIMEOUT_S, Figure, observe

from commbench.api import load_runs
from commbench.store.parquet import write_run

COMPARISONS = 20
LINKS = ("native", "1gbit", "900mbit")


def gate(folder: Path) -> Iterator[Figure]:
    """Each run is compared with the next. One run measures all links, and is then taken apart."""
    sweep = f"allreduce --sizes 4M --chunks none --launches 5 --link {','.join(LINKS)}"
    for number in range(COMPARISONS + 1):
        observe(f"{sweep} --out gate-{number}", folder)
        (run,) = load_runs(folder / f"gate-{number}")
        for link in LINKS:
            results = tuple(result for result in run.results if result.case.link == link)
            write_run(replace(run, results=results), folder / f"{link}-{number}.parquet")
    trials = (
        ("false alarms on an emulated link", "1gbit", "1gbit", 0, 0),
        ("false alarms on loopback", "native", "native", 0, 2),
        ("a link 10% slower, caught", "1gbit", "900mbit", COMPARISONS, COMPARISONS),
    )
    for name, base, new, least, most in trials:
        verdicts: Counter[str] = Counter()
        alarms = 0
        for number in range(COMPARISONS):
            sides = (f"{base}-{number}.parquet", f"{new}-{number + 1}.parquet")
            command = [COMMBENCH, "compare", *sides, "--across", "link", "--format", "json"]
            done = subprocess.run(command, cwd=folder, capture_output=True, timeout=TIMEOUT_S)
            verdicts.update(row["verdict"] for row in json.loads(done.stdout))
            alarms += done.returncode == 1
        remark = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
        yield Figure(name, alarms, "", least, most, remark)


def slower_run(folder: Path) -> Iterator[Figure]:
    """One launch per side. Each run is compared with the next, whose samples are scaled by 1.5."""
    for number in range(COMPARISONS + 1):
        observe(f"allreduce --out single-{number}", folder)
        (run,) = load_runs(folder / f"single-{number}")
        results = tuple(
            replace(one, samples={name: 1.5 * times for name, times in one.samples.items()})
            for one in run.results
        )
        write_run(replace(run, results=results), folder / f"scaled-{number}.parquet")
    yield _exits("a run 1.5 times as long (scaled)", folder, "single", "scaled-{}.parquet", 0, 0)
    yield _exits("healthy single launches", folder, "single", "single-{}", 1, inf)


def slower_job(folder: Path) -> Iterator[Figure]:
    """The slow job accumulates three batches per step, and the healthy one two."""
    script = Path(__file__).with_name("scripts") / "train.py"
    job = f"{sys.executable} -m torch.distributed.run --standalone --nproc-per-node 2 {script}"
    for number in range(COMPARISONS + 1):
        for name, passes in (("job", 2), ("slow-job", 3)):
            command = f"{job} --sync-every-pass --accumulate {passes}"
            observe(f"profile --out {name}-{number} -- {command}", folder)
    yield _exits("a job 1.5 times as long", folder, "job", "slow-job-{}", 0, 0)
    yield _exits("healthy reruns of a job", folder, "job", "job-{}", 1, 1)


def _exits(name: str, folder: Path, base: str, new: str, code: int, most: float) -> Figure:
    codes: Counter[int] = Counter()
    ratios = []
    for number in range(COMPARISONS):
        sides = f"{base}-{number}", new.format(number + 1)
        command = [COMMBENCH, "compare", *sides, "--format", "json"]
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=TIMEOUT_S)
        codes[done.returncode] += 1
        ratios.append(json.loads(done.stdout)[0]["overall_ratio"])
    counts = ", ".join(f"{count} exit {one}" for one, count in sorted(codes.items()))
    remark = f"{counts}; ratios {min(ratios):.2f} to {max(ratios):.2f}"
    return Figure(f"{name}: exit {code}", codes[code], "", most=most, remark=remark)
