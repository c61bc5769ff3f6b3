"""The targets of `import`: speed, and real logs read whole and right."""

from __future__ import annotations

import csv
import os
import re
import statistics
from collections.abc import Iterator
from decimal import Decimal
from itertools import combinations, islice
from pathlib import Path

from made_up_logs import nccl_log
from observing import Figure, measured_rows, observe

_ROW = re.compile(r"^(?:\S*:)?\s*([0-9]+) +(?:[0-9]+ +[a-z]|[0-9]+\.[0-9]).*", re.MULTILINE)


def many_logs(folder: Path) -> Iterator[Figure]:
    (folder / "logs").mkdir()
    for pair in islice(combinations([f"node{number}" for number in range(46)], 2), 1000):
        text = nccl_log("alltoall", pair) + nccl_log("sendrecv", pair)
        (folder / "logs" / "_".join(pair)).write_text(text)
    seconds = [observe(f"import logs --out imported-{turn}", folder).seconds for turn in range(7)]
    median, remark = statistics.median(seconds), f"{min(seconds):.1f} to {max(seconds):.1f} s"
    yield Figure("import 1,000 logs of 40 results", median, "s", most=10, remark=remark)
    yield Figure("  diagnose them", observe("diagnose imported-0", folder).seconds, "s")


def real_logs(folder: Path) -> Iterator[Figure]:
    """LOGS names a folder of logs. Its sources.tsv has what those that need flags do not say."""
    if not (given := os.environ.get("LOGS")):
        print("Real logs: not measured, since LOGS names no folder.")
        return
    root = Path(given).resolve()
    with (root / "sources.tsv").open() as file:
        sources = {row["file"]: row for row in csv.DictReader(file, delimiter="\t")}
    logs = sorted(root.rglob("*.log"))
    lost = off = compared = 0
    for log in logs:
        flags, lines = "", list(_ROW.finditer(log.read_text()))
        if source := sources.get(log.name):
            name = source["collective"].partition(",")[0].removeprefix("i")
            flags = f"--ranks {source['ranks']} --collective {name}"
            lost += abs(len(lines) - int(source["data_rows"]))
        rows = [row for row in measured_rows(f"import {log} {flags}", folder) if row["time_s"]]
        lines = [line for line in lines if int(line[1])]
        if rows and rows[0]["in_place"] is None:
            lost += abs(len(rows) - len(lines))
            continue
        halves = [line[0].split()[start:][:3] for line in lines for start in (-8, -4)]
        lost += abs(len(rows) - len(halves))
        for row, (time, _, busbw) in zip(rows, halves, strict=False):
            rounding = 0.5 * 10.0 ** int(Decimal(time).as_tuple().exponent) / float(time)
            off += abs(row["busbw_gb_s"] - float(busbw)) > 0.0051 + 1.1 * rounding * float(busbw)
            compared += 1
    yield Figure(f"results missing from {len(logs)} real logs", lost, "", most=0)
    yield Figure(f"of {compared} bandwidths, off the printed", off, "", most=0)
