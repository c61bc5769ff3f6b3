"""The targets of what `profile` says of a job: its step, its straggler, and its causes."""

import json
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from observing import COMMBENCH, TIMEOUT_S, Figure

SCRIPTS = Path(__file__).with_name("scripts")
RUNS = int(os.environ.get("RUNS", 10))
# A pattern for the scripts to run.
ONLY = os.environ.get("ONLY", "")
# The planted cause, its script, and the script with the fix.
PLANTED = (
    ("late-rank", "ddp late", "ddp"),
    ("uneven-work", "ddp late-in-turn", "ddp"),
    ("uneven-work", "ddp uneven-lengths", "ddp uneven-lengths fixed"),
    ("garbage-collection", "ddp garbage", "ddp"),
    ("periodic-stall", "ddp checkpoint", "ddp"),
    ("data-loader", "ddp slow-loader", "ddp"),
    ("bucket-size", "ddp one-bucket", "ddp"),
    ("buffer-broadcast", "ddp buffers", "ddp buffers fixed"),
    ("accumulation-syncs", "ddp accumulate", "ddp accumulate fixed"),
    ("small-collectives", "ddp metrics", "ddp"),
    ("blocking-collectives", "ddp own-reduction", "ddp"),
    ("resharding", "fsdp reshard", "fsdp"),
    ("reduce-precision", "fsdp float32", "fsdp"),
    ("accumulation-syncs", "fsdp accumulate", "fsdp accumulate fixed"),
    ("pipeline-bubble", "pipeline few-microbatches", "pipeline"),
    ("stage-imbalance", "pipeline uneven-stages", "pipeline"),
    ("expert-imbalance", "experts uneven-experts", "experts"),
)
HEALTHY = ("ddp", "fsdp", "tp-fsdp", "experts")


class Profile(NamedTuple):
    rows: Any
    # The script's own times of its steps, from its second.
    clock_s: list[float]

    def scoped(self, scope: str) -> Any:
        return [row for row in self.rows if row["scope"] == scope]

    @property
    def step_s(self) -> float:
        return float(statistics.fmean(row["time_s"] for row in self.scoped("rank")))

    @property
    def causes(self) -> Any:
        return [row for row in self.scoped("cause") if row["cause"] != "network"]

    @property
    def late_ranks(self) -> list[int]:
        return [row["rank"] for row in self.scoped("rank") if row["late_s"]]


def _run(folder: Path, script: str, *flags: str, task: str = "profile") -> Profile:
    """`script` has the words of planted.py, or begins with another file."""
    (history := folder / "history.log").unlink(missing_ok=True)
    words = script.split()
    file = words.pop(0) if words[0].endswith(".py") else "planted.py"
    ranks = "4" if "tp-fsdp" in words else "2"
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--nproc-per-node",
        ranks,
    ]
    job = [
        *launcher,
        str(SCRIPTS / file),
        *words,
        *(["--history", str(history)] * (file == "trainer.py")),
    ]
    printed = subprocess.check_output(
        [COMMBENCH, task, "--link", "1gbit", *flags, "--format", "json", "--", *job],
        cwd=folder,
        env=os.environ | {"HISTORY": str(history)},
        stderr=subprocess.DEVNULL,
        timeout=TIMEOUT_S,
    )
    ends_s = [float(line.split()[0]) for line in history.read_text().splitlines()]
    return Profile(json.loads(printed), [end - start for start, end in pairwise(ends_s)])


def step_clock(folder: Path) -> Iterator[Figure]:
    """The traced steps vs. the script's clock for the untraced steps just before them."""
    frameworks = [f"frameworks.py {name}" for name in ("deepspeed", "lightning") if find_spec(name)]
    for script in ("ddp", "fsdp reshard", "tp-fsdp", "pipeline", *frameworks, "trainer.py"):
        runs = (_run(folder, script, "--skip", "14", "--steps", "10") for _ in range(3))
        ratios = [one.step_s / statistics.fmean(one.clock_s[1:11]) for one in runs]
        remark = ", ".join(f"{one - 1:+.1%}" for one in ratios)
        yield Figure(
            f"{script}: step's error", 100 * (statistics.median(ratios) - 1), "%", -5, 5, remark
        )


def planted_causes(folder: Path) -> Iterator[Figure]:
    for cause, broken, fixed in (one for one in PLANTED if re.search(ONLY, one[1])):
        firsts, real = [], []
        for turn in range(RUNS):
            found = _run(folder, broken)
            firsts += [row | {"share": row["saving_s"] / found.step_s} for row in found.causes[:1]]
            if turn < 3 or turn % 3 == 0:
                real.append(1 - _long_step_s(folder, fixed) / _long_step_s(folder, broken))
        shares = [row["share"] for row in firsts if row["cause"] == cause]
        others = ", ".join(row["cause"] for row in firsts if row["cause"] != cause)
        yield Figure(f"{broken}: first, of {RUNS}", len(shares), "", 0.9 * RUNS, remark=others)
        predicted, gain = statistics.median(shares or [0]), statistics.median(real)
        remark = f"predicted {predicted:.1%}; real {gain:.1%}"
        yield Figure("  saving's error, points", 100 * (predicted - gain), "", -5, 5, remark)


def _long_step_s(folder: Path, script: str, *flags: str) -> float:
    """By the script's own clock, over 12 steps that are not traced."""
    return statistics.fmean(
        _run(folder, script, "--skip", "17", "--steps", "1", *flags).clock_s[2:14]
    )


def healthy_jobs(folder: Path) -> Iterator[Figure]:
    runs = [(script, _run(folder, script)) for _ in range(RUNS) for script in HEALTHY]
    named = [script for script, one in runs if one.late_ranks]
    name = f"healthy: name a late rank, of {len(runs)}"
    yield Figure(name, len(named), "", most=len(runs) / 40, remark=", ".join(named))
    causes = [f"{script}: {row['cause']}" for script, one in runs for row in one.causes[:1]]
    yield Figure("  list a cause", len(causes), "", most=len(runs) / 20, remark=", ".join(causes))


def late_in_two_dimensions(folder: Path) -> Iterator[Figure]:
    named = sum(_run(folder, "tp-fsdp late").late_ranks == [3] for _ in range(RUNS))
    yield Figure(f"TP x FSDP: the late rank is named, of {RUNS}", named, "", least=RUNS)


def faster_link(folder: Path) -> Iterator[Figure]:
    for script in ("ddp", "fsdp reshard float32", "tp"):
        ratios = []
        for _ in range(RUNS):
            slow = _run(folder, script)
            (network,) = (row for row in slow.scoped("cause") if row["cause"] == "network")
            real_s = _run(folder, script, "--link", "2gbit").step_s
            ratios.append((slow.step_s - network["saving_s"]) / real_s)
        remark = ", ".join(f"{one - 1:+.1%}" for one in ratios)
        yield Figure(
            f"{script}: error at 2gbit", 100 * (statistics.median(ratios) - 1), "%", -5, 5, remark
        )


def tuned_fsdp(folder: Path) -> Iterator[Figure]:
    (best,) = (
        row
        for row in _run(folder, "fsdp reshard", "--iters", "8", task="tune").rows
        if row["recommended"]
    )
    real = statistics.median(
        1 - _long_step_s(folder, "fsdp") / _long_step_s(folder, "fsdp reshard") for _ in range(3)
    )
    gain = 0 if best["in_use"] else best["gain"]
    remark = f"reported {gain:.1%}; the edited script saves {real:.1%}"
    yield Figure("FSDP: error of tune's gain, points", 100 * (gain - real), "", -3, 3, remark)


CAUSES = (step_clock, planted_causes, healthy_jobs, late_in_two_dimensions, faster_link, tuned_fsdp)
