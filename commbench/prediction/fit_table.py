"""The fitted costs of collectives, as a table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from commbench.core.text import counted, few, note_lines, wrapped
from commbench.core.units import format_bytes, format_seconds, significant
from commbench.prediction.fit import Fit, fit_rows
from commbench.render.columns import ABSENT
from commbench.render.wording import env_name

_ROW = "{:<14} {:>21} {:>9} {:>9} {:>10} {:>5} {:>6}"
_SCOPES = {"intra-node": "Within a node", "inter-node": "Across nodes", "unknown": "Hosts unknown"}


def fit_lines(fits: Sequence[Fit]) -> list[str]:
    rows, sections = fit_rows(fits), defaultdict(list)
    for fit, row in zip(fits, rows, strict=True):
        sections[_title(fit)].append(row)
    lines = []
    for title, section in sections.items():
        heading = _ROW.format(
            "collective", "sizes", "latency", "peak GB/s", "half at", "error", "worst"
        )
        lines += [*wrapped(title, indent="  "), heading, *map(_line, section), ""]
    notes = [
        "peak is bus bandwidth, and half at the least size that reaches half of it. error is the "
        "median over sizes, each predicted by a fit without it; that takes three sizes."
    ]
    if any(row["latency_extrapolated"] and row["latency_s"] for row in rows):
        notes.append("~ is extrapolated: no small message was measured.")
    if any(row["still_rising"] for row in rows):
        notes.append("+ was still rising at the largest size.")
    return lines + [line for text in notes for line in note_lines(text)]


def _title(fit: Fit) -> str:
    run, row = fit.run, fit.row
    hosts = f" on {counted(fit.hosts, 'host')} ({few(run.hosts, 2)})" if fit.hosts else ""
    parts = [
        f"{counted(fit.ranks, 'rank')}{hosts}",
        f"median of {fit.runs} runs" * (fit.runs > 1),
        row.groups and f"groups {row.groups}",
        f"emulated {row.link}" * row.emulated,
        row.algo * (row.algo != "native"),
        *(row.backend, run.ranks[0].device_model, env_name(run.env), run.label),
    ]
    return f"{_SCOPES[fit.scope]}: {', '.join(filter(None, parts))}"


def _line(row: dict[str, Any]) -> str:
    guessed, half = "~" * row["latency_extrapolated"], row["half_size_bytes"]
    ends = dict.fromkeys(format_bytes(row[key]) for key in ("least_bytes", "most_bytes"))
    return _ROW.format(
        row["benchmark"],
        "..".join(ends),
        guessed + format_seconds(row["latency_s"]) if row["latency_s"] else ABSENT,
        significant(row["peak_busbw_gb_s"]) + ("+" if row["still_rising"] else " "),
        "~" * (half < row["least_bytes"]) + format_bytes(half) if half else ABSENT,
        *(ABSENT if row[key] is None else f"{row[key]:.1%}" for key in ("error", "worst_error")),
    )
