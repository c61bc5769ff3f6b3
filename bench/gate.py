"""How often `compare` raises a false alarm, and how often it misses a slower link."""

from __future__ import annotations

import json
import subprocess
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from observing import COMMBENCH, TIMEOUT_S, Figure, observe

import commbench
from commbench.store.parquet import write_run

COMPARISONS = 20
LINKS = ("native", "1gbit", "900mbit")


def gate(folder: Path) -> Iterator[Figure]:
    """Each run is compared with the next. One run measures all links, and is then taken apart."""
    sweep = f"allreduce --sizes 4M --chunks none --launches 5 --link {','.join(LINKS)}"
    for number in range(COMPARISONS + 1):
        observe(f"{sweep} --out gate-{number}", folder)
        (run,) = commbench.load(folder / f"gate-{number}")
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
