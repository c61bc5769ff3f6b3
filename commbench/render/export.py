"""Rows of keys and values, for programs and documents."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable, Mapping, Sequence

from commbench.core.plan import STRATEGY_SETTINGS
from commbench.core.text import printable

Row = Mapping[str, object]


def as_json(rows: Sequence[Row]) -> str:
    return json.dumps(rows, indent=2, allow_nan=False) + "\n"


def as_csv(rows: Sequence[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(rows[:1])
    writer.writerows(map(_csv_cell, row.values()) for row in rows)
    return text.getvalue()


def _csv_cell(value: object) -> object:
    if isinstance(value, tuple | dict):
        return json.dumps(value)
    if not isinstance(value, str):
        return value
    text = printable(value)
    # A spreadsheet would run such a cell as a formula.
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text


_MARKDOWN_KEYS = (
    *("kind", "fault", "message", "remedy"),
    *("run_id", "label", "log", "benchmark", "model", "batch", "seq", "precision", "accumulate"),
    *("compress", "optimizer", "bucket_view", "static_graph", "find_unused", "backend"),
    *(*STRATEGY_SETTINGS, "world_size", "env", "groups", "group_index", "group_hosts", "in_place"),
    *("link", "emulated", "algo", "dtype", "op", "root", "mode", "compute", "size_bytes"),
    *("chunking", "chunk_bytes", "bucket_cap_mb", "buckets", "status", "reason"),
    *("predicted_s", "samples", "time_s", "time_lo_s"),
    *("time_hi_s", "algbw_gb_s", "busbw_gb_s", "expect_share", "late_rank"),
    *(
        "samples_per_s",
        "sent_bytes",
        "peak_memory_bytes",
        "bubble",
        "bubble_theory",
        "exposed_s",
        "overlap",
    ),
    *("overlap_lo", "overlap_hi", "overlap_uncertain", "timeline_overlap", "best", "ties_best"),
    *("source", "cluster", "dp", "microbatch_size", "tflops_per_gpu", "fits", "caveats", "scope"),
    *("hosts", "latency_s", "peak_busbw_gb_s", "half_size_bytes", "error"),
    *("recommended", "memory_bytes", "base_settings", "base_status", "new_status", "base_time_s"),
    *(
        "new_time_s",
        "ratio",
        "ratio_lo",
        "ratio_hi",
        "verdict",
        "spread_assumed",
        "launches_needed",
    ),
)


def as_markdown(rows: Sequence[Row]) -> str:
    """The main keys, without those that no row has."""
    keys = [key for key in _MARKDOWN_KEYS if any(row.get(key) is not None for row in rows)]
    if not keys:
        return ""
    body = [[_markdown_cell(row.get(key)) for key in keys] for row in rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (keys, ["---"] * len(keys), *body))


def _markdown_cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, tuple):
        return ", ".join(map(_markdown_cell, value))
    if isinstance(value, dict):
        return _markdown_cell(tuple(f"{name}={text}" for name, text in value.items()))
    if isinstance(value, float):
        return f"{value:.4g}"
    text = printable(str(value)).replace("&", "&amp;").replace("<", "&lt;")
    return re.sub(r"[\\`*_\[\]|~$]", r"\\\g<0>", text)


EXPORTERS: dict[str, Callable[[Sequence[Row]], str]] = {
    "json": as_json,
    "csv": as_csv,
    "markdown": as_markdown,
}
