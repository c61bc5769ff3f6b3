"""Stores a snapshot as Parquet: one row, with its ranks, groups and log lines as lists."""

from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from commbench.core.settings import validator
from commbench.core.world import MAX_RANKS, WorldShape
from commbench.jobs.hangs.record import SNAPSHOT, Snapshot
from commbench.store.formats import FORMAT_VERSION, checking
from commbench.store.schema import columns_of
from commbench.store.tables import plain, write_table

_LISTS = "ranks", "states", "groups", "lines"
_FIELDS = columns_of(Snapshot, without=("world", "path"))
# A run has other columns of these names.
_COLUMNS = {name: f"{SNAPSHOT}_{name}" if name in _LISTS else name for name in _FIELDS}
SCHEMA = pa.schema(
    {"commbench_format": pa.int64(), "benchmark": pa.string()}
    | {_COLUMNS[name]: kind for name, kind in _FIELDS.items()}
    | columns_of(WorldShape)
)


def snapshot_file_name(snapshot: Snapshot) -> str:
    return f"{SNAPSHOT}-{snapshot.run_id}.parquet"


def snapshot_table(snapshot: Snapshot) -> pa.Table:
    row = {column: plain(getattr(snapshot, name)) for name, column in _COLUMNS.items()}
    row |= {"commbench_format": FORMAT_VERSION, "benchmark": SNAPSHOT, **vars(snapshot.world)}
    return pa.Table.from_pylist([row], SCHEMA)


def write_snapshot(snapshot: Snapshot, path: Path, replaces: bool = False) -> Snapshot:
    write_table(snapshot_table(snapshot), path, replaces, compression="zstd")
    return replace(snapshot, path=path)


def is_snapshot(table: pa.Table) -> bool:
    return _COLUMNS["states"] in table.column_names


def snapshot_in(table: pa.Table, path: Path) -> Snapshot:
    (row,) = table.to_pylist()
    fields = {name: row[column] for name, column in _COLUMNS.items()}
    for info in fields["ranks"]:
        info |= {key: dict(info[key]) for key in ("versions", "environment")}
    with checking():
        snapshot: Snapshot = validator(Snapshot)(fields | {"world": row, "path": path})
        groups = {None, *(group.name for group in snapshot.groups)}
        if not all(call.group in groups for one in snapshot.states for call in one.calls):
            raise ValueError("a call's group is missing")
        if not 0 <= snapshot.world.world_size <= MAX_RANKS:
            raise ValueError("the number of ranks is out of range")
    return snapshot
