"""The fitted costs of collectives, as a table."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from commbench.core.grouping import group_by
from commbench.core.variables import env_name
from commbench.prediction.fit import Fit, fit_rows
from commbench.text.numbers import format_bytes, format_seconds, significant
from commbench.text.table import Column, table_lines
from commbench.text.wording import counted, few, joined, note_lines, wrapped

_SCOPES = {"intra-node": "Within a node", "inter-node": "Across nodes", "unknown": "Hosts unknown"}


def fit_lines(fits: Sequence[Fit]) -> list[str]:
    rows, lines = fit_rows(fits), []
    for title, section in group_by(range(len(fits)), lambda index: _title(fits[index])).items():
        lines += [*wrapped(title, "  "), *table_lines(_COLUMNS, (rows[n] for n in section)), ""]
    notes = [
        "peak = the highest bus bandwidth; half at = the smallest size that reaches half of it; "
        "error = the median leave-one-out error over the sizes, which needs three or more."
    ]
    if any(row["latency_extrapolated"] and row["latency_s"] for row in rows):
        notes.append("~ is extrapolated: no small message was measured.")
    if any(row["still_rising"] for row in rows):
        notes.append("+ was still rising at the largest size.")
    return lines + [line for text in notes for line in note_lines(text)]


def _title(fit: Fit) -> str:
    run, row = fit.run, fit.row
    hosts = f" on {counted(fit.hosts, 'host')} ({few(run.hosts, 2)})" if fit.hosts else ""
    settings = joined(
        f"{counted(fit.ranks, 'rank')}{hosts}",
        fit.runs > 1 and f"median of {fit.runs} runs",
        row.case.groups and f"groups {row.case.groups}",
        row.emulated and f"emulated {row.case.link}",
        row.case.labels.get("algo"),
        *(row.world.backend, run.ranks[0].device_model, env_name(run.env), run.label),
    )
    return f"{_SCOPES[fit.scope]}: {settings}"


def _sizes(row: dict[str, Any]) -> str:
    return "..".join(dict.fromkeys(format_bytes(row[key]) for key in ("least_bytes", "most_bytes")))


def _latency(row: dict[str, Any]) -> str | None:
    mark = "~" if row["latency_extrapolated"] else ""
    return mark + format_seconds(row["latency_s"]) if row["latency_s"] else None


def _peak(row: dict[str, Any]) -> str:
    return significant(row["peak_busbw_gb_s"]) + ("+" if row["still_rising"] else " ")


def _half_size(row: dict[str, Any]) -> str | None:
    half = row["half_size_bytes"]
    return ("~" if half < row["least_bytes"] else "") + format_bytes(half) if half else None


_COLUMNS: list[Column[dict[str, Any]]] = [
    Column("collective", 14, itemgetter("benchmark"), left=True),
    Column("sizes", 21, _sizes),
    Column("latency", 9, _latency),
    Column("peak GB/s", 9, _peak),
    Column("half at", 10, _half_size),
    Column("error", 5, itemgetter("error"), "{:.1%}".format),
    Column("worst", 6, itemgetter("worst_error"), "{:.1%}".format),
]
