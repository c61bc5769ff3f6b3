"""The Parquet schema of a run, with a row for each rank of each case.

Columns, their types and the format version all follow from the fields of the stored records.
"""

from collections.abc import Collection
from dataclasses import is_dataclass
from datetime import datetime
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import pyarrow as pa

from commbench.core.case import case_types
from commbench.core.plan import Sampling
from commbench.core.results import CaseResult, RankInfo, Run, Span
from commbench.core.settings import settings_of
from commbench.core.world import World

_SCALARS = {
    str: pa.string(),
    int: pa.int64(),
    float: pa.float64(),
    bool: pa.bool_(),
    datetime: pa.timestamp("us", tz="UTC"),
}


def arrow_type(annotation: Any) -> pa.DataType:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (UnionType, Union):
        return arrow_type(next(kind for kind in arguments if kind is not NoneType))
    if origin is tuple:
        return pa.list_(arrow_type(arguments[0]))
    if origin is dict:
        return pa.map_(*map(arrow_type, arguments))
    if is_dataclass(annotation):
        return pa.struct(columns_of(annotation))
    return _SCALARS[str if origin is Literal else annotation]


def columns_of(*records: Any, without: Collection[str] = ()) -> dict[str, pa.DataType]:
    return {
        name: arrow_type(annotation)
        for record in dict.fromkeys(records)
        for name, annotation in get_type_hints(record).items()
        if name in settings_of(record) and name not in without
    }


_CASES = case_types().values()
RUN_COLUMNS = columns_of(Run, without=("world", "sampling", "ranks", "results", "path"))
WORLD_COLUMNS, SAMPLING_COLUMNS, RANK_COLUMNS = map(columns_of, (World, Sampling, RankInfo))
RESULT_COLUMNS = columns_of(
    CaseResult, without=("case", "group", "samples", "timelines", "facts", "launch_rounds")
)
CASE_COLUMNS = columns_of(*_CASES, without=("group_index",))
FACT_COLUMNS = columns_of(*(case.facts for case in _CASES))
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
        "timeline": arrow_type(tuple[Span, ...]),
    }
)
TYPES = tuple(zip(SCHEMA.names, SCHEMA.types, strict=True))
