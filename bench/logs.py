"""The targets of `import`: speed, and real logs read whole and right."""

from __future__ import annotations

import csv
import os
import re
from collections.abc import Iterator
from decimal import Decimal
from functools import partial
from itertools import combinations
from math import isclose
from pathlib import Path
from typing import Any

from made_up_logs import nccl_log
from observing import Figure, observe
from random_clusters import random_cluster

import commbench
from commbench.reports.rows import summary_rows

CLUSTERS = 1000
_ROW = re.compile(r"^(?:\S*:)?\s*([0-9]+) +(?:[0-9]+ +[a-z]|[0-9]+\.[0-9]).*", re.MULTILINE)


def many_logs(folder: Path) -> Iterator[Figure]:
    """A log of 40 results for every pair of 128 hosts, of which 64 are slow."""
    (folder / "logs").mkdir()
    for one, other in combinations(range(128), 2):
        pair, gb_s = (f"node{one}", f"node{other}"), (3 if one < 64 else 10) + other / 1000
        text = nccl_log("alltoall", pair, gb_s) + nccl_log("sendrecv", pair, gb_s)
        (folder / "logs" / "_".join(pair)).write_text(text)
    import_s = observe("import logs --out imported", folder).seconds
    stored_mb = sum(path.stat().st_size for path in (folder / "imported").iterdir()) / 1e6
    yield Figure("import 8,128 logs", import_s, "s", most=127 / 4, remark=f"{stored_mb:.0f} MB")
    yield Figure(
        "  diagnose them", observe("diagnose imported", folder, 1).seconds, "s", most=import_s
    )


def planted_faults(folder: Path) -> Iterator[Figure]:
    found = cleared = 0
    for cluster in map(random_cluster, range(CLUSTERS)):
        kinds = list(zip(cluster.planted, cluster.named(), strict=True))
        found += all(planted <= named for planted, named in kinds)
        cleared += all(named <= planted for planted, named in kinds)
    yield Figure("random clusters: all planted faults named", 100 * found / CLUSTERS, "%", least=99)
    yield Figure("  no healthy host named", 100 * cleared / CLUSTERS, "%", least=99)


def absurd_inputs(folder: Path) -> Iterator[Figure]:
    log = nccl_log("broadcast")
    suite = (
        f'iters = {list(range(1, 1001))}\n[[benchmark]]\nname = "allreduce"\nsizes = "4..4000:+4"'
    )
    files = {
        "dots.toml": ["a", ".a" * 30_000, " = 1"],
        "cases.toml": ['chunks = "none"\n', suite],
        "newlines.log": [log, "\n" * 10 * 2**20],
        "line.log": [log, *["x" * 2**20] * 250],
        "returns.log": ["\r" * 200_000, log],
        "ranks.log": [log.replace("Rank 3", "Rank 131071")] * 1000,
    }
    model = "--layers 96 --hidden 12288 --heads 96 --global-batch 720720"
    commands = [f"predict {model} --gpus 720720 --interleave 1..64:+1"]
    for name, parts in files.items():
        with (folder / name).open("w") as file:
            file.writelines(parts)
        commands.append(f"run {name} --dry-run" if "toml" in name else f"import {name}")
    for command in commands:
        observed = observe(command, folder, 0 if "returns" in command else 2)
        yield Figure(command[:40], observed.seconds, "s", most=3)
        yield Figure("  memory", observed.peak_gb, "GB", most=1)


def real_logs(folder: Path) -> Iterator[Figure]:
    """LOGS names a folder of logs. Its sources.tsv has what those that need flags do not say."""
    if not (given := os.environ.get("LOGS")):
        print("Real logs: not measured, since LOGS names no folder.")
        return
    root = Path(given).resolve()
    with (root / "sources.tsv").open() as file:
        sources = {row["file"]: row for row in csv.DictReader(file, delimiter="\t")}
    logs = sorted(root.rglob("*.log"))
    lost, agreements = 0, list[bool]()
    for number, log in enumerate(logs):
        flags: dict[str, Any] = {}
        # A launcher's prefix can come before the size.
        lines = [
            found.string[found.start(1) : found.end()].split()
            for found in _ROW.finditer(log.read_text())
        ]
        if source := sources.get(log.name):
            name = source["collective"].partition(",")[0].removeprefix("i")
            flags = {"ranks": int(source["ranks"]), "collective": name}
            lost += abs(len(lines) - int(source["data_rows"]))
        runs = commbench.import_logs(log, folder / f"real-{number}", **flags)
        rows = [row for row in summary_rows(runs) if row["time_s"]]
        lines = [line for line in lines if int(line[0])]
        is_osu = bool(rows) and rows[0]["in_place"] is None
        printed = lines if is_osu else [line[start:][:3] for line in lines for start in (-8, -4)]
        lost += abs(len(rows) - len(printed))
        agrees = partial(_agrees_with_osu, log=log.read_text()) if is_osu else _agrees_with_nccl
        agreements += map(agrees, rows, printed)
    yield Figure(f"results missing from {len(logs)} real logs", lost, "", most=0)
    yield Figure(f"of {len(agreements)} results, misread", agreements.count(False), "", most=0)


def _agrees_with_nccl(row: Any, printed: list[str]) -> bool:
    time, _, busbw = printed
    rounding = 0.5 * 10.0 ** int(Decimal(time).as_tuple().exponent) / float(time)
    return bool(abs(row["busbw_gb_s"] - float(busbw)) <= 0.0051 + 1.1 * rounding * float(busbw))


def _agrees_with_osu(row: Any, printed: list[str], log: str) -> bool:
    """OSU prints an all-gather's size per rank, and a non-blocking test's time under Pure Comm."""
    titles = re.findall(r"Size|\w[\w. ]*\(\S+\)", re.findall("# Size.*", log)[0])
    time_us = float(printed[titles.index("Pure Comm.(us)") if "Pure Comm." in log else 1])
    parts = row["world_size"] if row["benchmark"] == "allgather" else 1
    return row["size_bytes"] == int(printed[0]) * parts and isclose(1e6 * row["time_s"], time_us)
