"""Writes a run as one Parquet file, and reads it back."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from commbench.spec.results import PREDICTED, Run
from commbench.store import schema
from commbench.store.validation import (
    FORMAT_VERSION,
    UnreadableError,
    checked_version,
    validated_run,
)


def write_run(run: Run, path: Path) -> None:
    """The file appears whole or not at all, and never replaces another."""
    table = pa.Table.from_pylist(list(_rows(run)), schema.SCHEMA)
    draft = path.with_name(f".{path.stem}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            pq.write_table(table, file, compression="zstd", write_page_checksum=True)
            file.flush()
            os.fsync(file.fileno())
        try:
            os.link(draft, path)
        except OSError:
            # Either the name is taken, or this file system has no hard links.
            if path.exists():
                raise
            draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)


def _rows(run: Run) -> Iterator[dict[str, Any]]:
    of_run = {name: getattr(run, name) for name in schema.RUN_COLUMNS}
    of_run |= {"commbench_format": FORMAT_VERSION, **asdict(run.world), **asdict(run.sampling)}
    of_ranks = [asdict(rank) for rank in run.ranks]
    for case_id, result in enumerate(run.results):
        of_case = {
            **asdict(result.case),
            **asdict(result.facts),
            "case_id": case_id,
            "group_id": result.group,
            "launch": result.launch,
            "emulated": result.case.emulated,
            "source": run.source_of(result),
            "status": result.status,
            "reason": result.reason,
        }
        groups = run.groups_of(result.case) if result.case.groups else []
        group_of = {rank: index for index, members in enumerate(groups) for rank in members}
        for rank, of_rank in enumerate(of_ranks):
            others = {name: values[rank] for name, values in result.samples.items()}
            main = {name: others.pop(name, None) for name in schema.SAMPLE_COLUMNS}
            timeline = list(map(asdict, result.timelines[rank])) if result.timelines else None
            rest = {
                "group_index": group_of.get(rank),
                "other_samples": others,
                "timeline": timeline,
            }
            yield of_run | of_case | of_rank | main | rest


def read_run(path: Path) -> Run:
    try:
        # Arrow's threads would need the interpreter to let go of a Python file, and one that does
        # so while the interpreter ends aborts the process.
        with pa.OSFile(os.fsencode(path)) as source:
            file = pq.ParquetFile(source, page_checksum_verification=True)
            if "commbench_format" not in file.schema_arrow.names:
                raise UnreadableError("not a commbench result")
            table = file.read()
        if not len(table):
            raise UnreadableError("damaged (it has no rows)")
        version = checked_version(table["commbench_format"][0].as_py())
        for name, since in schema.ADDED_IN.items():
            if since > version and name not in table.column_names:
                table = table.append_column(name, pa.nulls(len(table)))
        return validated_run(_run_fields(table) | {"path": path}, version)
    except PermissionError:
        raise UnreadableError(os.strerror(errno.EACCES)) from None
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError, OverflowError) as error:
        detail = str(error).strip().partition("\n")[0].partition(". ")[0][:100]
        raise UnreadableError(f"damaged, or not Parquet ({detail})") from None


def _run_fields(table: pa.Table) -> dict[str, Any]:
    table.validate(full=True)
    if len(table["run_id"].unique()) > 1:
        raise UnreadableError("it holds several runs, and a result file holds one")
    first = _first_row(table)
    ranks = first["world_size"]
    # Figures from some of the ranks would look right and be wrong.
    if not 0 < ranks <= len(table) or len(table) % ranks:
        raise UnreadableError("damaged (rows are missing)")
    if not np.array_equal(table["rank"].to_pylist(), np.arange(len(table)) % ranks):
        raise UnreadableError("damaged (rows are missing or out of order)")
    cases = [table.slice(start, ranks) for start in range(0, len(table), ranks)]
    if any(len(rows["case_id"].unique()) > 1 for rows in cases):
        raise UnreadableError("damaged (rows are missing or out of order)")
    return {
        **_pick(first, schema.RUN_COLUMNS),
        "env": dict(first["env"] or ()),
        # Rows that are only predicted say so, whatever the rest of their run is.
        "source": min(table["source"].unique().to_pylist(), key=PREDICTED.__eq__),
        "world": _pick(first, schema.WORLD_COLUMNS),
        "sampling": _pick(first, schema.SAMPLING_COLUMNS) | {"launches": first["launches"] or 1},
        "ranks": [
            row | {name: dict(row[name]) for name in ("versions", "environment")}
            for row in cases[0].select(list(schema.RANK_COLUMNS)).to_pylist()
        ],
        "results": [_result_fields(rows) for rows in cases],
    }


def _result_fields(rows: pa.Table) -> dict[str, Any]:
    first = _first_row(rows)
    samples: dict[str, Any] = {}
    for name in schema.SAMPLE_COLUMNS:
        column = rows[name].combine_chunks()
        if column.null_count < len(rows):
            if len(column.value_lengths().unique()) > 1:
                raise UnreadableError(f"damaged (samples of {name} are missing)")
            samples[name] = column.flatten().to_numpy(zero_copy_only=False).reshape(len(rows), -1)
    others = [dict(row) for row in rows["other_samples"].to_pylist()]
    samples |= {name: [row[name] for row in others] for name in others[0]}
    return {
        "case": _pick(first, schema.CASE_COLUMNS),
        "facts": _pick(first, schema.FACT_COLUMNS),
        "group": first["group_id"],
        "launch": first["launch"] or 0,
        "status": first["status"],
        "reason": first["reason"],
        "samples": samples,
        "timelines": () if rows["timeline"].null_count else rows["timeline"].to_pylist(),
    }


def _first_row(rows: pa.Table) -> dict[str, Any]:
    """The settings, which every row repeats."""
    per_rank = [*schema.SAMPLE_COLUMNS, *schema.RANK_COLUMNS, "other_samples", "timeline"]
    return dict(rows.drop_columns(per_rank).slice(0, 1).to_pylist()[0])


def _pick(row: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: row[name] for name in names}
