"""Writes a run as one Parquet file, and reads it back."""

import errno
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from commbench.core.results import IMPORTED, PREDICTED, CaseResult, Run
from commbench.store import formats, schema
from commbench.store.formats import UnreadableError

# These are null in the file of an imported run, and have these placeholders in memory.
_NOT_IN_LOGS = {"pin": False, "threads": 1, "timeout_s": 0.0}
_OF_RUN = [*schema.RUN_COLUMNS, *schema.WORLD_COLUMNS, *schema.SAMPLING_COLUMNS]
_OF_CASE = [*schema.CASE_COLUMNS, *schema.FACT_COLUMNS, *schema.RESULT_COLUMNS, "group_id"]


def write_run(run: Run, path: Path) -> None:
    write_table(table_of(run), path)


def write_table(table: pa.Table, path: Path) -> None:
    """Writes atomically, and never replaces an existing file."""
    # In memory, because each of Arrow's many writes to a Python file would take the GIL.
    content = pa.BufferOutputStream()
    # Without samples there is little to compress, and setting zstd up for each column takes long.
    codec = "zstd" if _has_samples(table) else "snappy"
    pq.write_table(table, content, compression=codec, write_page_checksum=True)
    draft = path.with_name(f".{path.stem}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content.getvalue())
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


def _has_samples(table: pa.Table) -> bool:
    return bool(table["time_s"].null_count < len(table))


def table_of(run: Run) -> pa.Table:
    """Values of the run, a case or a rank are converted once, and then repeated for each row."""
    of_run = {name: getattr(run, name) for name in schema.RUN_COLUMNS if name != "source"}
    of_run |= {"commbench_format": formats.FORMAT_VERSION, **vars(run.world), **vars(run.sampling)}
    if run.is_imported:
        of_run |= dict.fromkeys(_NOT_IN_LOGS)
    of_cases = [_of_case(run, case_id, result) for case_id, result in enumerate(run.results)]
    cases, ranks = np.divmod(np.arange(len(of_cases) * len(run.ranks)), len(run.ranks))
    columns = {
        **_columns([of_run], np.zeros_like(ranks)),
        **_columns(of_cases, cases),
        **_columns(list(map(vars, run.ranks)), ranks),
        **_columns([row for result in run.results for row in _of_ranks(run, result)]),
    }
    nulls = cache(partial(pa.nulls, len(ranks)))
    arrays = [columns[name] if name in columns else nulls(kind) for name, kind in schema.TYPES]
    return pa.table(arrays, schema=schema.SCHEMA)


def _columns(rows: Sequence[Mapping[str, Any]], order: Any = None) -> dict[str, pa.Array]:
    """Omits the columns that are entirely null, as most are."""
    rows = [{key: _plain(value) for key, value in row.items() if value is not None} for row in rows]
    names = tuple(dict.fromkeys(name for row in rows for name in row))
    together = pa.array(rows, _struct_of(names))
    together = together if order is None else together.take(order)
    return dict(zip(names, together.flatten(), strict=True))


def _plain(value: Any) -> Any:
    """Arrow takes records as dictionaries."""
    if isinstance(value, tuple):
        return list(map(_plain, value))
    return vars(value) if hasattr(value, "__dataclass_fields__") else value


@cache
def _struct_of(names: tuple[str, ...]) -> pa.DataType:
    return pa.struct(list(map(schema.SCHEMA.field, names)))


def _of_case(run: Run, case_id: int, result: CaseResult) -> dict[str, Any]:
    return {
        **_pick(result.case.settings, schema.CASE_COLUMNS),
        **_pick(vars(result), schema.RESULT_COLUMNS),
        **vars(result.facts),
        "case_id": case_id,
        "group_id": result.group,
        "emulated": result.case.emulated,
        "source": run.source_of(result),
    }


def _of_ranks(run: Run, result: CaseResult) -> Iterator[dict[str, Any]]:
    groups = run.groups_of(result.case) if result.case.is_grouped else []
    group_of = {rank: index for index, members in enumerate(groups) for rank in members}
    for rank in range(len(run.ranks)):
        others = {name: values[rank] for name, values in result.samples.items()}
        yield {
            **{name: others.pop(name, None) for name in schema.SAMPLE_COLUMNS},
            "group_index": group_of.get(rank),
            "other_samples": others,
            "timeline": result.timelines[rank] if result.timelines else None,
        }


def read_run(path: Path) -> Run:
    try:
        # Not a Python file: Arrow's threads need the GIL to release one, and doing so during
        # interpreter shutdown aborts the process.
        with pa.OSFile(os.fsencode(path)) as source:
            file = pq.ParquetFile(source, page_checksum_verification=True)
            if "commbench_format" not in file.schema_arrow.names:
                raise UnreadableError("not a commbench result")
            table = file.read()
        if not len(table):
            raise UnreadableError("damaged (it has no rows)")
        version = formats.checked_version(table["commbench_format"][0].as_py())
        for name in set(schema.SCHEMA.names) - set(table.column_names):
            if formats.ADDED_IN.get(name, 1) <= version:
                raise UnreadableError(f"damaged (the column {name} is missing)")
        return formats.validated_run(_run_fields(table) | {"path": path}, version)
    except PermissionError:
        raise UnreadableError(os.strerror(errno.EACCES)) from None
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError, OverflowError) as error:
        detail = str(error).strip().partition("\n")[0].partition(". ")[0][:100]
        raise UnreadableError(f"damaged, or not Parquet ({detail})") from None


def _run_fields(table: pa.Table) -> dict[str, Any]:
    table.validate(full=True)
    if len(table["run_id"].unique()) > 1:
        raise UnreadableError("it holds several runs, and a result file holds one")
    (first,) = _plain_rows(table.slice(0, 1), _OF_RUN)
    if first["source"] == IMPORTED:
        first |= _NOT_IN_LOGS
    ranks = first.get("stored_ranks") or first["world_size"]
    # Results that have lost some of their ranks would be plausible but wrong.
    if not 0 < ranks <= len(table) or len(table) % ranks:
        raise UnreadableError("damaged (rows are missing)")
    case_ids = table["case_id"].to_numpy().reshape(-1, ranks)
    numbers = table["rank"].to_numpy().reshape(-1, ranks)
    in_order = (numbers == numbers[0]).all() and (np.diff(numbers[0]) > 0).all()
    if not in_order or (case_ids != case_ids[:, :1]).any():
        raise UnreadableError("damaged (rows are missing or out of order)")
    starts = range(0, len(table), ranks)
    cases = _plain_rows(table.select(_in(table, _OF_CASE)).take(np.array(starts)), _OF_CASE)
    of_ranks = table.select([*schema.SAMPLE_COLUMNS, "other_samples", "timeline"])
    has_samples = _has_samples(table)
    return {
        **_pick(first, schema.RUN_COLUMNS),
        "env": dict(first.get("env") or ()),
        # Predicted rows have their own source; the run's is that of the other rows.
        "source": min(table["source"].unique().to_pylist(), key=PREDICTED.__eq__),
        "world": _pick(first, schema.WORLD_COLUMNS),
        "sampling": _pick(first, schema.SAMPLING_COLUMNS),
        "ranks": [
            row | {name: dict(row[name]) for name in ("versions", "environment")}
            for row in _plain_rows(table.slice(0, ranks), list(schema.RANK_COLUMNS))
        ],
        "results": [
            _result_fields(case) | (_measured(of_ranks.slice(start, ranks)) if has_samples else {})
            for case, start in zip(cases, starts, strict=True)
        ],
    }


def _result_fields(row: dict[str, Any]) -> dict[str, Any]:
    return {
        "case": _pick(row, schema.CASE_COLUMNS),
        "facts": _pick(row, schema.FACT_COLUMNS),
        "group": row["group_id"],
        **_pick(row, schema.RESULT_COLUMNS),
    }


def _measured(rows: pa.Table) -> dict[str, Any]:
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
        "samples": samples,
        "timelines": () if rows["timeline"].null_count else rows["timeline"].to_pylist(),
    }


def _plain_rows(rows: pa.Table, names: Sequence[str]) -> list[dict[str, Any]]:
    """Skips the conversion of columns that are entirely null, as most are."""
    names = _in(rows, names)
    filled = [name for name in names if rows[name].null_count < len(rows)]
    empty = dict.fromkeys(names)
    return [empty | row for row in rows.select(filled).to_pylist()]


def _in(table: pa.Table, names: Iterable[str]) -> list[str]:
    present = set(table.column_names)
    return [name for name in names if name in present]


def _pick(row: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: row[name] for name in names if name in row}
