"""The targets of `profile` and `tune` on ordinary training scripts."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from observing import COMMBENCH, TIMEOUT_S, Figure

SCRIPTS = Path(__file__).with_name("scripts")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
LATE_S, RUNS, ALTERNATIONS = 0.2, 5, 6
# The script, its flags, its own cap, the link, and the steps of a run that is timed by itself.
TUNED = {
    "a single bucket": ("train.py", "--width 1024 --batch 256", 1000, "1gbit", 25),
    "a good cap": ("train.py", "--width 1024 --batch 256", 4, "1gbit", 25),
    "Trainer": ("trainer.py", "", None, "1gbit", 40),
}


def _rows(words: Sequence[object], folder: Path) -> Any:
    task, *rest = map(str, words)
    command = [COMMBENCH, task, "--format", "json", *rest]
    quiet = subprocess.DEVNULL
    return json.loads(subprocess.check_output(command, cwd=folder, stderr=quiet, timeout=TIMEOUT_S))


def late_rank(folder: Path) -> Iterator[Figure]:
    def late(*flags: object) -> list[Any]:
        rows = _rows(["profile", "--", *TORCHRUN, SCRIPTS / "train.py", *flags], folder)
        return [row for row in rows if row["late_s"]]

    for delay_s, where in ((LATE_S, "loader"), (LATE_S / 4, "host")):
        runs = [late("--late-s", delay_s, "--late-in", where) for _ in range(RUNS)]
        right = [rows[0] for rows in runs if [row["rank"] for row in rows] == [1]]
        right = [row for row in right if where in row["late_cause"]]
        name = f"{1e3 * delay_s:.0f} ms late in the {where}: named, of {RUNS}"
        yield Figure(name, len(right), "", least=RUNS)
        error = max((abs(row["late_s"] / delay_s - 1) for row in right), default=1)
        yield Figure("  largest error of the delay", 100 * error, "%", most=10)
    named = sum(bool(late()) for _ in range(2 * RUNS))
    yield Figure(f"no late rank: runs that name one, of {2 * RUNS}", named, "", most=0)


def _step_s(
    script: Sequence[object], cap: float | None, link: str, steps: int, folder: Path
) -> float:
    """The edited script, timed by its own log. commbench only limits the link."""
    (log := folder / "steps.log").unlink(missing_ok=True)
    edited = [*script, *(["--cap", cap] if cap else []), "--steps", steps, "--history", log]
    command = [COMMBENCH, "profile", "--link", link, "--skip", 10**6, "--", *TORCHRUN, *edited]
    subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, timeout=TIMEOUT_S)
    ends_s = [float(line.split()[0]) for line in log.read_text().splitlines()][5:]
    return statistics.median(end - start for start, end in pairwise(ends_s))


def tuned_scripts(folder: Path) -> Iterator[Figure]:
    for name, (file, flags, cap, link, steps) in TUNED.items():
        script = [SCRIPTS / file, *flags.split()]
        own = ["--cap", cap] if cap else []
        rows = _rows(["tune", "--link", link, "--", *TORCHRUN, *script, *own], folder)
        (chosen,) = (row for row in rows if row["recommended"])
        reported = 0.0 if chosen["in_use"] else chosen["gain"]
        # If it says to keep the setting, the edit to check is its best other cap.
        other = min((row for row in rows if not row["in_use"]), key=lambda row: row["time_s"])
        edit = (other if chosen["in_use"] else chosen)["bucket_cap_mb"]
        gains = []
        for turn in range(ALTERNATIONS):
            order = (cap, edit) if turn % 2 else (edit, cap)
            times_s = {one: _step_s(script, one, link, steps, folder) for one in order}
            gains.append(1 - times_s[edit] / times_s[cap])
        real = statistics.median(gains)
        error = max(real, 0) if chosen["in_use"] else abs(reported - real)
        remark = (
            f"reported {reported:.1%}; cap {edit} really saves {real:.1%} "
            f"({min(gains):.1%} to {max(gains):.1%})"
        )
        yield Figure(
            f"{name}: error of tune's gain, points", 100 * error, "", most=3, remark=remark
        )
