"""The targets of explaining a hang: the right ranks, the time it takes, and the watch's cost."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from made_up_hangs import Hang, dump_of, hang, step_of
from observing import COMMBENCH, TIMEOUT_S, Figure, observe

import commbench

HANGS = Path(os.environ.get("HANGS", Path(__file__).parents[2] / "shared" / "hangs"))
SCRIPT = Path(__file__).with_name("scripts") / "stalling.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
# Those that the tests do not use.
SEEDS = range(1000, 1200)


def _named(dumps: Path, out: Path) -> set[int]:
    found = commbench.diagnose(commbench.import_logs(dumps, out))
    return {rank for ranks in found["ranks"] for rank in ranks}


def planted_hangs(folder: Path) -> Iterator[Figure]:
    missed, accused = [], []
    for seed in SEEDS:
        made = hang(seed)
        named = _named(made.write(folder / f"hang-{seed}"), folder / f"named-{seed}")
        missed += [made.kind] if made.culprits - named else []
        accused += [made.kind] if named - made.culprits else []
    share = 100 / len(SEEDS)
    right = 100 - share * len(missed)
    yield Figure(
        "made-up hangs: the rank at fault is named", right, "%", 98, remark=", ".join(missed)
    )
    yield Figure(
        "  a rank that only waited", share * len(accused), "%", most=1, remark=", ".join(accused)
    )


def real_hangs(folder: Path) -> Iterator[Figure]:
    for name, planted in (("gpu-error", {12, 14}), ("lock-gil", {9, 14})):
        if (HANGS / name).is_dir():
            named = _named(HANGS / name, folder / name)
            yield Figure(
                f"{name}: wrong ranks", len(named ^ planted), "", most=0, remark=str(named)
            )


def many_dumps(folder: Path) -> Iterator[Figure]:
    """Rank 0 stops before the step's last call."""
    for rank in range(1024):
        program = (step := step_of(rank, 8, 4, 32)) * (2000 // len(step) + 1)
        dump = dump_of(rank, program, len(program) - 1, len(program) - (rank == 0))
        Hang("stuck", {0}, {rank: dump}).write(folder / "many")
    runs = observe("import many --out dumped", folder), observe("diagnose dumped", folder, 1)
    assert list(commbench.diagnose(folder / "dumped")["ranks"]) == [(0,)]
    yield Figure("1,024 dumps of 2,000 entries", sum(one.seconds for one in runs), "s", most=30)
    yield Figure("  largest process", max(one.peak_gb for one in runs), "GB", most=2)


def hang_delay(folder: Path) -> Iterator[Figure]:
    """From the end of the last step until the report is printed."""
    history = folder / "delay.log"
    job = [*TORCHRUN, str(SCRIPT), str(history), "20", "hangs"]
    command = [COMMBENCH, "profile", "--keep-running", "--out", "delay", "--", *job]
    options: dict[str, Any] = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.DEVNULL,
        "text": True,
    }
    with subprocess.Popen(["timeout", "120", *command], cwd=folder, **options) as process:
        assert process.stdout
        next(line for line in process.stdout if "stopped in step 20" in line)
        delay_s = time.time() - json.loads(history.read_text())[-1]
        process.terminate()
    yield Figure("a hang after steps of 200 ms is explained in", delay_s, "s", most=30)


def watch_cost(folder: Path) -> Iterator[Figure]:
    """The steps after the traced ones vs. those of the job alone."""
    history = folder / "cost.log"
    job = [*TORCHRUN, str(SCRIPT), str(history), "60"]
    watched = [COMMBENCH, "profile", "--keep-running", "--skip", "1", "--steps", "1", "--", *job]

    def step_s(command: list[str]) -> float:
        subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=TIMEOUT_S)
        ends = json.loads(history.read_text())[20:]
        return float(statistics.fmean(end - start for start, end in pairwise(ends)))

    ratios = [step_s(watched) / step_s(job) for _ in range(int(os.environ.get("RUNS", 10)))]
    remark = f"{min(ratios) - 1:+.1%} to {max(ratios) - 1:+.1%}"
    yield Figure(
        "cost of the watch", 100 * (statistics.median(ratios) - 1), "%", most=1, remark=remark
    )


HANG_TARGETS = (planted_hangs, real_hangs, many_dumps, hang_delay, watch_cost)
