"""Stores a job as Parquet: a row for each rank, with its steps, calls and work as lists."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from commbench.core.results import Floats
from commbench.core.settings import validator
from commbench.core.units import link_bit_s
from commbench.core.world import WorldShape
from commbench.jobs.record import (
    ELEMENT_BYTES,
    PROFILE,
    WORK_KINDS,
    Call,
    Ddp,
    Job,
    RankRecord,
    Step,
    TracedGroup,
)
from commbench.store.formats import FORMAT_VERSION, check_result, checking
from commbench.store.schema import RANK_COLUMNS, arrow_type, columns_of
from commbench.store.tables import plain, write_table

_OF_JOB = columns_of(Job, without=("world", "ranks", "path", "groups", "records", "totals"))
_OF_WORLD = columns_of(WorldShape)
_WORK = pa.struct({"kind": pa.string(), "start_s": pa.float64(), "end_s": pa.float64()})
_LISTS = {
    # Only the first row has the groups. A call's `group` is an index into them.
    "job_groups": arrow_type(tuple[TracedGroup, ...]),
    "job_steps": arrow_type(tuple[Step, ...]),
    "job_calls": pa.list_(pa.struct(columns_of(Call) | {"group": pa.int64()})),
    "job_ddp": arrow_type(Ddp),
    "job_work": pa.list_(_WORK),
}
_PLAIN = {
    "commbench_format": pa.int64(),
    "benchmark": pa.string(),
    # Shows that no row was lost.
    "stored_ranks": pa.int64(),
    **_OF_JOB,
    **_OF_WORLD,
    **RANK_COLUMNS,
    "origin_s": pa.float64(),
}
# Whole nanoseconds that rise take two or three bytes each, and floats would take eight.
_ENCODINGS = {
    f"{column}.list.element.{name}": "DELTA_BINARY_PACKED"
    for column in ("job_calls", "job_work")
    for name in ("start_s", "end_s", "launch_s", "ready_s")
}


def _in_nanoseconds(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_list(kind):
        return pa.list_(_in_nanoseconds(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct({one.name: _in_nanoseconds(one.type) for one in kind})
    return pa.decimal128(18, 9) if kind == pa.float64() else kind


SCHEMA = pa.schema(_PLAIN | {name: _in_nanoseconds(kind) for name, kind in _LISTS.items()})


def file_name(job: Job) -> str:
    return f"{PROFILE}-{job.run_id}.parquet"


def write_job(job: Job, path: Path, replaces: bool = False) -> Job:
    """Returns the job as it will be read, with its times rounded."""
    table = job_table(job)
    options = {"use_dictionary": False, "store_decimal_as_integer": True, "store_schema": False}
    write_table(table, path, replaces, compression="zstd", column_encoding=_ENCODINGS, **options)
    return job_in(table, path)


def job_table(job: Job) -> pa.Table:
    shared = {name: plain(getattr(job, name)) for name in _OF_JOB} | vars(job.world)
    shared |= {
        "commbench_format": FORMAT_VERSION,
        "benchmark": PROFILE,
        "stored_ranks": len(job.ranks),
    }
    numbers = {group: number for number, group in enumerate(job.groups)}
    rows = [
        shared | plain(info) | _row_of(record, numbers)
        for info, record in zip(job.ranks, job.records.values(), strict=True)
    ]
    rows[0]["job_groups"] = plain(job.groups)
    table = pa.Table.from_pylist(rows, pa.schema(_PLAIN | _LISTS)).drop_columns("job_work")
    work = [_work_list(record.work) for record in job.records.values()]
    return table.append_column("job_work", pa.concat_arrays(work)).cast(SCHEMA)


def _row_of(record: RankRecord, numbers: Mapping[TracedGroup, int]) -> dict[str, Any]:
    calls = [
        {name: getattr(call, name) for name in Call.__match_args__}
        | {"group": numbers.get(call.group)}
        for call in record.calls
    ]
    lists = {"job_steps": plain(record.steps), "job_calls": calls, "job_ddp": plain(record.ddp)}
    return lists | {"origin_s": record.origin_s}


def _work_list(work: Mapping[str, Floats]) -> pa.Array:
    """A rank can have a million intervals, so they never become Python objects."""
    order = np.repeat(range(len(work)), list(map(len, work.values())))
    columns = pa.array(work).take(order), *np.concatenate(list(work.values())).T
    entries = pa.StructArray.from_arrays(columns, fields=list(_WORK))
    return pa.ListArray.from_arrays([0, len(entries)], entries)


def job_in(table: pa.Table, path: Path) -> Job:
    table = table.select(SCHEMA.names).cast(pa.schema(_PLAIN | _LISTS))
    rows = table.drop_columns("job_work").to_pylist()
    with checking():
        if any(table[name].null_count for name in ("job_calls", "job_work")):
            raise ValueError("a rank's calls or work are missing")
        groups = validator(tuple[TracedGroup, ...])(rows[0]["job_groups"])
        records = {
            row["rank"]: _record_in(row, work.values, groups)
            for row, work in zip(rows, table["job_work"], strict=True)
        }
        return validated_job(rows, path=path, groups=groups, records=records)


def validated_job(rows: Sequence[Mapping[str, Any]], **fields: Any) -> Job:
    """`rows` has one for each rank."""
    first = rows[0]
    fields |= {name: first[name] for name in _OF_JOB if name in first}
    ranks = [
        {**row, **{key: dict(row[key]) for key in ("versions", "environment")}} for row in rows
    ]
    job: Job = validator(Job)(fields | {"world": first, "ranks": ranks})
    check_result(job, first["stored_ranks"] or job.world.world_size)
    link_bit_s(job.link)
    return job


def _record_in(row: Mapping[str, Any], work: pa.Array, groups: Sequence[TracedGroup]) -> RankRecord:
    kinds, *times = work.flatten()
    spans, known = np.column_stack(times), dict(enumerate(groups))
    unnamed = TracedGroup()
    fields = {
        "origin_s": row["origin_s"],
        "steps": row["job_steps"],
        "calls": [call | {"group": known.get(call["group"], unnamed)} for call in row["job_calls"]],
        "work": {kind: spans[np.asarray(pc.equal(kinds, kind))] for kind in WORK_KINDS},
        "ddp": row["job_ddp"],
    }
    record: RankRecord = validator(RankRecord)(fields)
    _check_record(record)
    return record


def _check_record(record: RankRecord) -> None:
    if not (record.steps and (record.steps_s > 0).all()):
        raise ValueError("a rank's steps are missing")
    if not all(np.isfinite(spans).all() for spans in record.work.values()):
        raise ValueError("a time is missing")
    if any(one.time_s < 0 or one.dtype not in (None, *ELEMENT_BYTES) for one in record.calls):
        raise ValueError("a call has a negative time or an unknown type")
    if not all(0 <= one.step < len(record.steps) for one in record.calls):
        raise ValueError("a call is in no step")
    if (ddp := record.ddp) and not all(
        one.step < len(record.steps)
        and max(one.calls) < len(record.calls)
        and (len(one.calls), len(one.ready_s)) == (len(ddp.layout), len(ddp.gradients))
        for one in ddp.passes
    ):
        raise ValueError("DDP's buckets do not match the calls")
