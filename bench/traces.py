"""The targets of reading traces: real ones give the published figures, quickly."""

from __future__ import annotations

import gzip
import json
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from observing import TIMEOUT_S, Figure, observe, observe_program, stored_rows

import commbench
from commbench.jobs.record import Job
from commbench.jobs.simulation.model import StepModel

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
# Means per step in milliseconds, from an independent script: the step, compute, communication and
# exposed time. A pair is the range over the ranks.
TODAYS_MS: dict[str, tuple[Any, ...]] = {
    "nanogpt-h100-8-ranks": (42.04, (29.2, 29.5), (4.54, 12.9), (3.64, 11.5)),
    "nanogpt-h100-1-of-8-before": (61.00, 56.34, 4.55, 3.24),
    "nanogpt-h100-1-of-8-after": (60.44, 55.98, 4.55, 3.02),
    "moe-deepep-h200-8-ranks": (106.8, (45.7, 47.1), (55.6, 57.0), (55.6, 57.0)),
    "vllm-b200-1-of-8": (83.4, 8.65, 2.14, 2.14),
    "megatron-tp-v100-2-ranks": ((58.1, 61.0), (0.84, 1.09), (0.27, 48.4), (0.164, 48.3)),
    "dlrm-late-rank-v100-4-ranks": (226.5, (108, 111), (34.4, 75), (26.2, 38)),
    "moe-alltoallv-b200-1-of-2": (33.6, 20.5, 4.23, 3.85),
}
TODAYS_STRAGGLERS = {
    "nanogpt-h100-8-ranks": {1: "host"},
    "megatron-tp-v100-2-ranks": {0: "device"},
    "dlrm-late-rank-v100-4-ranks": {2: "host"},
}
# Each prints its seconds without the imports.
_TIMED = "import sys, time; {}; start = time.monotonic(); {}; print(time.monotonic() - start)"
_HTA = _TIMED.format(
    "from hta.trace_analysis import TraceAnalysis",
    "TraceAnalysis(trace_dir=sys.argv[1]).get_comm_comp_overlap(visualize=False)",
)
_OURS = _TIMED.format(
    "import commbench.reports.rows, commbench.importers.importing, pandas, pyarrow.dataset; "
    "commbench.reports.rows.summary_keys(); commbench.diagnosis.kind.all_kinds()",
    "commbench.summarize(commbench.import_logs(*sys.argv[1:]))",
)
_IMPORTING = _TIMED.format("import commbench", "commbench.import_logs(*sys.argv[1:])")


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


def todays_traces(folder: Path) -> Iterator[Figure]:
    if not (root := _root("Today's traces")):
        return
    for name in (*TODAYS_MS, MI300, "dlrm-v100-8-ranks"):
        (job,) = commbench.import_logs(root / name, folder / f"today-{name}")
        assert isinstance(job, Job) and job.path
        model = StepModel(job)
        if expected := TODAYS_MS.get(name):
            frame = commbench.summarize(job).query("scope == 'rank'")
            found_ms = 1e3 * frame[["time_s", "compute_s", "comm_s", "exposed_s"]].astype(float)
            ranges = [np.broadcast_to(one, 2) for one in expected]
            error = abs(found_ms.agg(["min", "max"]).to_numpy().T / ranges - 1).max()
            yield Figure(f"{name}: largest error", 100 * error, "%", most=2)
            late = dict(frame.dropna(subset="late_s")[["rank", "late_cause"]].to_numpy())
            yield Figure(
                "  the right straggler", late == TODAYS_STRAGGLERS.get(name, {}), "", least=1
            )
        if job.has_all_ranks:
            yield Figure(f"{name}: simulation's error", 100 * model.error, "%", most=2)
        if name in (MI300, "nanogpt-h100-8-ranks"):
            share = job.path.stat().st_size / sum(
                one.stat().st_size for one in (root / name).iterdir()
            )
            yield Figure("  stored size over the gzipped traces'", share, "x", most=0.1)


def many_ranks(folder: Path) -> Iterator[Figure]:
    """The 8 ranks of the H100 job, 64 times over."""
    if not (root := _root("Many ranks")):
        return
    (traces := folder / "many").mkdir()
    for number, path in enumerate(sorted((root / "nanogpt-h100-8-ranks").glob("*.json.gz"))):
        text = gzip.decompress(path.read_bytes()).decode()
        text = re.sub(r'"(world_size|pg_size|Group size)": 8', r'"\1": 512', text)
        text = re.sub(r'"ranks": \[[0-9, ]+\]', '"ranks": []', text)
        start, rest = text.split(f'"rank": {number}', 1)
        packed = gzip.compress(rest.encode(), 1)
        for rank in range(number, 512, 8):
            own = gzip.compress(f'{start}"rank": {rank}'.encode())
            (traces / f"rank-{rank}.json.gz").write_bytes(own + packed)
    reading_s = _timed(sys.executable, _IMPORTING, traces, folder / "of-many")[0]
    analysis_s = observe("show of-many", folder).seconds
    remark = f"{analysis_s:.1f} s vs. {reading_s:.1f} s"
    yield Figure(
        "512 ranks: analysis over reading", analysis_s / reading_s, "x", most=1, remark=remark
    )


def _split_mi300(root: Path, target: Path, copies: int, repeats: int, ranks: int) -> None:
    """A file per rank, as HTA needs. `copies` multiplies the ranks, and `repeats` the steps."""
    (path,) = (root / MI300).iterdir()
    events = [
        one
        for one in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        if "args" in one
    ]
    target.mkdir()
    for rank in range(ranks):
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


def _made(root: Path, target: Path, copies: int, repeats: int, ranks: int = 4) -> Path:
    """In another process, because a child's peak memory starts at its parent's."""
    paths = f"Path({str(root)!r}), Path({str(target)!r})"
    call = f"traces._split_mi300({paths}, {copies}, {repeats}, {ranks})"
    code = f"import traces; from pathlib import Path; {call}"
    subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parent, check=True, timeout=TIMEOUT_S
    )
    return target


def _timed(python: str, code: str, *words: Path) -> tuple[float, float, float]:
    """Seconds of reading, seconds of the whole process, and its largest process's GB."""
    observed = observe_program([python, "-c", code, *map(str, words)])
    return float(observed.printed.split()[-1]), observed.seconds, observed.peak_gb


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
    large = observe(f"import {_made(root, folder / 'ranks', 10, 1)} --out more-ranks", folder)
    yield Figure("10 times the ranks: time", large.seconds / small.seconds, "x", most=12)
    yield Figure("  memory of the largest process", large.peak_gb / small.peak_gb, "x", most=1.15)
    files = (_made(root, folder / f"steps-{n}", 1, n, ranks=1) / "rank-0.json.gz" for n in (7, 70))
    small, large = (
        observe(f"import {(last := one)} --out {one.parent}-out", folder) for one in files
    )
    # A gzip file ends with its unpacked size.
    size_gb = int.from_bytes(last.read_bytes()[-4:], "little") / 1e9
    remark = f"{large.seconds:.1f} s for {size_gb:.2f} GB"
    yield Figure(
        "10 times the steps: time", large.seconds / small.seconds, "x", most=12, remark=remark
    )
    yield Figure("  memory over the trace's size", large.peak_gb / size_gb, "x", most=2)
