"""The one Parquet schema, with a row for each rank of each case. docs/results.md describes it.

Columns, their types and the format version all follow from the fields of the stored records.
"""

from collections.abc import Collection
from dataclasses import is_dataclass
from datetime import datetime
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin, get_type_hints

import pyarrow as pa

from commbench.core.plan import Sampling, World
from commbench.core.registry import benchmarks
from commbench.core.results import CaseResult, RankInfo, Run, Span
from commbench.core.settings import settings_of

_SCALARS = {
    str: pa.string(),
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
    datetime: pa.timestamp("us", tz="UTC"),
}


def _arrow_type(annotation: Any) -> pa.DataType:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is UnionType:
        return _arrow_type(next(kind for kind in arguments if kind is not NoneType))
    if origin is tuple:
        return pa.list_(_arrow_type(arguments[0]))
    if origin is dict:
        return pa.map_(*map(_arrow_type, arguments))
    if is_dataclass(annotation):
        return pa.struct(_columns(annotation))
    return _SCALARS[str if origin is Literal else annotation]


def _columns(*records: Any, without: Collection[str] = ()) -> dict[str, pa.DataType]:
    return {
        name: _arrow_type(annotation)
        for record in dict.fromkeys(records)
        for name, annotation in get_type_hints(record).items()
        if name in settings_of(record) and name not in without
    }


_CASES = [benchmark.case for benchmark in benchmarks().values()]
RUN_COLUMNS = _columns(Run, without=("world", "sampling", "ranks", "results", "path"))
WORLD_COLUMNS, SAMPLING_COLUMNS, RANK_COLUMNS = map(_columns, (World, Sampling, RankInfo))
RESULT_COLUMNS = _columns(
    CaseResult, without=("case", "group", "samples", "timelines", "facts", "launch_rounds")
)
CASE_COLUMNS = _columns(*_CASES, without=("group_index",))
FACT_COLUMNS = _columns(*(case.facts for case in _CASES))
SAMPLE_COLUMNS = dict.fromkeys(("time_s", "compute_s", "comm_s"), pa.list_(pa.float64()))

SCHEMA = pa.schema(
    {
        "commbench_format": pa.int64(),
        **RUN_COLUMNS,
        **WORLD_COLUMNS,
        **SAMPLING_COLUMNS,
        "case_id": pa.int64(),
        "group_id": pa.int64(),
        **CASE_COLUMNS,
        "emulated": pa.bool_(),
        **RESULT_COLUMNS,
        **FACT_COLUMNS,
        **RANK_COLUMNS,
        "group_index": pa.int64(),
        **SAMPLE_COLUMNS,
        # A map, so that a benchmark with other phases needs no other schema.
        "other_samples": pa.map_(pa.string(), pa.list_(pa.float64())),
        "timeline": _arrow_type(tuple[Span, ...]),
    }
)
TYPES = tuple(zip(SCHEMA.names, SCHEMA.types, strict=True))
