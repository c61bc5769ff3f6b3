"""Reads a job of format 8, which has only sums. Each sum is a case, with a row for each rank."""

from pathlib import Path
from typing import Any

import pyarrow as pa

from commbench.core.settings import validator
from commbench.jobs.parquet import validated_job
from commbench.jobs.record import Job
from commbench.jobs.totals import Totals
from commbench.store.formats import checking
from commbench.store.parquet import check_rows


def has_totals(table: pa.Table) -> bool:
    return "scope" in table.column_names and table["scope"][0].as_py() == "rank"


def job_with_totals(table: pa.Table, path: Path) -> Job:
    (first,) = table.slice(0, 1).to_pylist()
    count = first["stored_ranks"] or first["world_size"]
    check_rows(table["case_id"].to_numpy(), table["rank"].to_numpy(), count)
    ranks = table.slice(0, count).to_pylist()
    cases = table.take(list(range(0, len(table), count))).to_pylist()
    with checking():
        samples = [row | dict(row["other_samples"]) for row in ranks]
        names = (
            "time_s",
            "compute_s",
            "comm_s",
            "exposed_s",
            "loader_s",
            *dict(first["other_samples"]),
        )
        totals = validator(Totals)(
            first
            | {
                "step_times": {name: [row[name] for row in samples] for name in names},
                "timelines": [row["timeline"] for row in ranks],
                "calls": [_call_total(row) for row in cases if row["scope"] == "collective"],
                "caps": [_predicted_cap(row) for row in cases if row["scope"] == "bucket"],
            }
        )
        if len({times.shape for times in totals.step_times.values()}) > 1:
            raise ValueError("samples are missing")
        untraced_s = list(filter(None, [first["unprofiled_s"]]))
        return validated_job(ranks, path=path, totals=totals, untraced_s=untraced_s)


def _call_total(row: dict[str, Any]) -> dict[str, Any]:
    kind = row | {"size_bytes": row["requested_bytes"], "group_size": row["participants"]}
    times = {"time_s": "reported_s", "wait_s": "mean_wait_s", "transfer_s": "mean_transfer_s"}
    return row | {"kind": kind} | {name: row[column] for name, column in times.items()}


def _predicted_cap(row: dict[str, Any]) -> dict[str, Any]:
    cap = (
        row["chunk_bytes"] if row["chunking"] == "fixed" else row["uneven_bytes"] or row["chunking"]
    )
    return row | {"cap": cap, "step_s": row["predicted_s"], "overlap": row["predicted_overlap"]}
