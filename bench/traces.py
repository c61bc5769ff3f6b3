"""The targets of reading traces: real ones give the published figures, quickly."""

from __future__ import annotations

import gzip
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from observing import TIMEOUT_S, Figure, observe, stored_rows

MI300 = "ddp-resnet-mi300-4-ranks"
# In milliseconds. Rank 0's are those of the TraceLens report that AMD published with the trace.
MI300_MS = {
    "total_compute_s": (47.634, 43.711, 43.631, 42.112),
    "total_comm_s": (64.471, 46.985, 49.845, 3.591),
    "total_exposed_s": (41.068, 37.330, 39.781, 3.384),
}
MI300_BUCKETS = [4 * n for n in (1_257_572, 6_822_912, 6_563_840, 6_637_568, 2_431_040)]
OVERLAPS = {
    "dlrm-v100-8-ranks": (4.50, 2.47, 7.88, 3.31, 0.56, 0.64, 7.56, 9.51),
    "ddp-resnet-a100-1-of-2": (15.61,),
    "old-format-2-of-128": (14.95, 19.93),
}
# Each prints its seconds without the imports.
_TIMED = "import sys, time; {}; start = time.monotonic(); {}; print(time.monotonic() - start)"
_HTA = _TIMED.format(
    "from hta.trace_analysis import TraceAnalysis",
    "TraceAnalysis(trace_dir=sys.argv[1]).get_comm_comp_overlap(visualize=False)",
)
_OURS = _TIMED.format(
    "import commbench.analysis.summary, commbench.importers.importing, pandas",
    "commbench.summarize(commbench.import_logs(*sys.argv[1:]))",
)


def _root(part: str) -> Path | None:
    if given := os.environ.get("TRACES"):
        return Path(given).resolve()
    print(f"{part}: not measured, since TRACES names no folder.")
    return None


def real_traces(folder: Path) -> Iterator[Figure]:
    if not (root := _root("Real traces")):
        return

    def rows_of(name: str, scope: str) -> Any:
        observe(f"import {root / name} --out {name}", folder)
        return [row for row in stored_rows(folder / name) if row["scope"] == scope]

    ranks = rows_of(MI300, "rank")
    errors_ms = (
        abs(1e3 * row[key] - expected)
        for key, by_rank in MI300_MS.items()
        for row, expected in zip(ranks, by_rank, strict=True)
    )
    yield Figure("MI300: largest error of 12 times", 1e3 * max(errors_ms), "us", most=1)
    waiting = min(row["wait_s"] / row["comm_s"] for row in ranks[:3])
    yield Figure("  least share of waiting, ranks 0-2", 100 * waiting, "%", least=90)
    late = [row["rank"] for row in ranks if row["late_s"]]
    yield Figure("  rank 3 alone is named late", late == [3], "", least=1)
    (default,) = (row for row in rows_of(MI300, "bucket") if row["chunking"] == "default")
    is_same = default["bucket_bytes"] == MI300_BUCKETS == ranks[0]["bucket_bytes"]
    yield Figure("  simulated default buckets are the real ones", is_same, "", least=1)
    for name, expected in OVERLAPS.items():
        found = (100 * row["timeline_overlap"] for row in rows_of(name, "rank"))
        error = max(abs(one - other) for one, other in zip(found, expected, strict=True))
        yield Figure(f"{name}: overlap error, points", error, "", most=0.01)


def _split_mi300(root: Path, target: Path, copies: int = 1, repeats: int = 1) -> None:
    """A file per rank, as HTA needs. `copies` multiplies the ranks, and `repeats` the steps."""
    (path,) = (root / MI300).iterdir()
    events = [
        one
        for one in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        if "args" in one
    ]
    target.mkdir()
    for rank in range(4):
        own = [one for one in events if one["args"].get("rank") == rank]
        for event in own:
            event["args"] = {key: value for key, value in event["args"].items() if key != "rank"}
        body = json.dumps([_later(one, turn) for turn in range(repeats) for one in own])
        for number in range(rank, 4 * copies, 4):
            about = json.dumps({"backend": "nccl", "rank": number, "world_size": 4 * copies})
            text = f'{{"schemaVersion": 1,\n"distributedInfo": {about},\n"traceEvents": {body}}}'
            (target / f"rank-{number}.json.gz").write_bytes(gzip.compress(text.encode(), 1))


def _later(event: Any, turn: int) -> Any:
    ids = {
        k: event["args"][k] + turn * 10**7
        for k in ("correlation", "External id")
        if k in event["args"]
    }
    name = re.sub(r"(?<=^ProfilerStep#)\d+", lambda n: str(int(n[0]) + 3 * turn), event["name"])
    return event | {"name": name, "ts": event["ts"] + turn * 2e5, "args": event["args"] | ids}


def _made(root: Path, target: Path, copies: int, repeats: int) -> Path:
    """In another process, because a child's peak memory starts at its parent's."""
    call = f"traces._split_mi300(Path({str(root)!r}), Path({str(target)!r}), {copies}, {repeats})"
    code = f"import traces; from pathlib import Path; {call}"
    subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parent, check=True, timeout=TIMEOUT_S
    )
    return target


def _timed(python: str, code: str, *words: Path) -> tuple[float, float, float]:
    """Seconds of reading, seconds of the whole process, and its largest process's GB."""
    started, command = time.monotonic(), [python, "-c", code, *map(str, words)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    assert process.stdout
    printed = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed.")
    return float(printed.split()[-1]), time.monotonic() - started, usage.ru_maxrss * 1024 / 1e9


def _beside_hta(traces: Path, folder: Path) -> Iterator[Figure]:
    ours, hta = [], []
    for turn in range(5):
        reading_s = _timed(sys.executable, _OURS, traces, folder / f"api-{traces.name}-{turn}")[0]
        whole = observe(f"import {traces} --out cli-{traces.name}-{turn}", folder)
        ours.append((reading_s, whole.seconds, whole.peak_gb))
        hta.append(_timed(str(Path(sys.prefix, "hta/bin/python")), _HTA, traces))
    medians = (map(statistics.median, zip(*side, strict=True)) for side in (ours, hta))
    reading, with_start_up, (our_gb, hta_gb) = zip(*medians, strict=True)
    times = {f"{traces.name}: speed over HTA's": reading, "  with startup": with_start_up}
    for name, (our_s, hta_s) in times.items():
        yield Figure(name, hta_s / our_s, "x", 3, remark=f"{our_s:.2f} s vs. {hta_s:.2f} s")
    remark = f"{our_gb:.2f} GB vs. {hta_gb:.2f} GB"
    yield Figure("  memory over HTA's largest process", our_gb / hta_gb, "x", most=1, remark=remark)


def trace_speed(folder: Path) -> Iterator[Figure]:
    if not (root := _root("Reading traces")):
        return
    base = _made(root, folder / "mi300", 1, 1)
    for traces in (base, *(root / name for name in OVERLAPS)):
        yield from _beside_hta(traces, folder)
    small = observe(f"import {base} --out small", folder)
    for name, copies, repeats in (("ranks", 10, 1), ("steps", 1, 10)):
        large = observe(
            f"import {_made(root, folder / name, copies, repeats)} --out more-{name}", folder
        )
        yield Figure(f"10 times the {name}: time", large.seconds / small.seconds, "x", most=11)
        most = 1.15 if name == "ranks" else 11
        yield Figure("  memory", large.peak_gb / small.peak_gb, "x", most=most)
