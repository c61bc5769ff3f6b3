"""Whether the main commands give a clear answer, and whether their intervals can be trusted."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mean, median

import numpy as np
from observing import COMMBENCH, TIMEOUT_S, Figure, measured_rows, observe, stored_rows

import commbench
from commbench.analysis.choice import SLOWER, choose_best
from commbench.analysis.overlap import overlap_of
from commbench.analysis.ratios import Ratios
from commbench.analysis.statistics import Estimate
from commbench.api import load_runs
from commbench.core.results import CaseResult

STEP_RUNS, REPEATS, RESAMPLES = 5, 10, 500
SMALL_SWEEP = "allreduce --sizes 1K,64K,4M --chunks none"


def decisive_step(folder: Path) -> Iterator[Figure]:
    for number in range(1, STEP_RUNS + 1):
        seconds = observe(f"ddp-step --model 60m --out step-{number}", folder).seconds
        rows = [row for row in stored_rows(folder / f"step-{number}") if row["emulated"]]
        (single,) = (row for row in rows if row["buckets"] == 1)
        slower_by = 100 * (single["slowdown_lo"] or 0)
        remark = f"{single['slowdown'] or 0:.0%} slower in {single['samples']} rounds"
        name = f"run {number}: single bucket slower by at least"
        yield Figure(name, slower_by, "%", least=0.01, remark=remark)
        width = max(row["overlap_hi"] - row["overlap_lo"] for row in rows)
        yield Figure("  widest overlap interval, in points", 100 * width, "", most=20)
        compute_s = median(row["compute_s"] for row in rows)
        remark = f"{seconds:.0f} s, compute {compute_s:.2f} s"
        yield Figure("  run time over compute_s", seconds / compute_s, "x", most=160, remark=remark)


def repeated_sweep(folder: Path) -> Iterator[Figure]:
    by_size = defaultdict(list)
    for _ in range(REPEATS):
        for row in measured_rows(SMALL_SWEEP, folder):
            by_size[row["size_bytes"]].append(row)
    holds, widths = [], []
    for rows in by_size.values():
        overall_s = median(row["time_s"] for row in rows)
        holds += [row["time_lo_s"] <= overall_s <= row["time_hi_s"] for row in rows]
        widths += [(row["time_hi_s"] - row["time_lo_s"]) / row["time_s"] for row in rows]
    remark = f"median width {median(widths):.0%}"
    name = "intervals that hold the overall median"
    yield Figure(name, 100 * mean(holds), "%", least=80, remark=remark)


def resampled_rounds(folder: Path) -> Iterator[Figure]:
    """A long run stands for the truth, and short runs are drawn from its rounds."""
    observe("ddp-step --model 60m --link 2.5gbit --iters 40 --out long", folder)
    yield from coverage(load_runs(folder / "long")[0].results, rounds=6)


def coverage(sweep: Sequence[CaseResult], rounds: int) -> Iterator[Figure]:
    random, available = np.random.default_rng(0), sweep[0].samples["time_s"].shape[1]
    truths, accused = _estimates(sweep), []
    holds: dict[str, list[bool]] = defaultdict(list)
    for _ in range(RESAMPLES):
        drawn = random.choice(available, rounds)
        short = [_with_rounds(result, drawn) for result in sweep]
        for name, estimates in _estimates(short).items():
            holds[name] += map(_holds, estimates, truths[name])
        # With each round's times shuffled among the cases, no case is slower than another.
        times_s = np.array([result.samples["time_s"].max(axis=0) for result in short])
        shuffled = random.permuted(times_s, axis=0)[:, np.newaxis]
        equal = [replace(r, samples={"time_s": s}) for r, s in zip(short, shuffled, strict=True)]
        choice = choose_best(equal)
        assert choice
        accused += [standing == SLOWER for standing in choice.standings.values()]
    for name, found in holds.items():
        yield Figure(f"coverage of {name}, {rounds} rounds", 100 * mean(found), "%", least=90)
    yield Figure("equal cases called slower", 100 * mean(accused), "%", most=5)


def _with_rounds(result: CaseResult, rounds: np.ndarray) -> CaseResult:
    names = "time_s", "compute_s", "comm_s"
    return replace(result, samples={name: result.samples[name][:, rounds] for name in names})


def _estimates(sweep: Sequence[CaseResult]) -> dict[str, list[Estimate]]:
    ratios = Ratios(sweep)
    (default,) = (one for one in sweep if one.case.is_baseline)
    slowdowns = (ratios.slowdown(one, default) for one in sweep if one is not default)
    return {
        "overlap": [overlap_of(one, [r for r in sweep if r is not one]) for one in sweep],
        "slowdown": list(filter(None, slowdowns)),
    }


def _holds(estimate: Estimate, truth: Estimate) -> bool:
    assert estimate.lo is not None and estimate.hi is not None
    return estimate.lo <= truth.value <= estimate.hi


def busy_neighbor(folder: Path) -> Iterator[Figure]:
    def reported(kind: str) -> int:
        count = 0
        for number in range(REPEATS):
            observe(f"allreduce --sizes 1K --chunks none --out {kind}-{number}", folder)
            findings = commbench.diagnose(folder / f"{kind}-{number}")
            count += "busy-host" in list(findings.get("kind", ()))
        return count

    with _spinning():
        busy = reported("busy")
    yield Figure(f"busy neighbor reported, of {REPEATS}", busy, "", least=REPEATS)
    yield Figure(f"quiet machine reported, of {REPEATS}", reported("quiet"), "", most=0)


@contextlib.contextmanager
def _spinning() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbor:
        try:
            os.sched_setaffinity(neighbor.pid, {max(os.sched_getaffinity(0))})
            yield
        finally:
            neighbor.kill()


def many_ranks(folder: Path) -> Iterator[Figure]:
    """The yardstick is what the ranks would need if each imported torch itself."""
    ranks, started = 32, time.monotonic()
    importing = [sys.executable, "-c", "import torch.distributed"]
    for process in [subprocess.Popen(importing) for _ in range(ranks)]:
        process.wait(TIMEOUT_S)
    separate_s, started = time.monotonic() - started, time.monotonic()
    command = [COMMBENCH, "barrier", "--ranks", str(ranks), "--iters", "2", "--out", "many"]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=quiet) as process:
        assert process.stdout is not None
        # The run's header is printed once all ranks have joined.
        process.stdout.readline()
        joined_s = time.monotonic() - started
        process.communicate(timeout=TIMEOUT_S)
    remark = f"{ranks} separate imports take {separate_s:.1f} s"
    yield Figure(f"{ranks} local ranks join", joined_s, "s", most=separate_s / 4, remark=remark)


ANSWERS = (decisive_step, repeated_sweep, resampled_rounds, busy_neighbor, many_ranks)
