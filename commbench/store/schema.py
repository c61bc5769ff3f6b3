"""The one Parquet schema: a row for each rank of each case. docs/results.md describes it."""

from __future__ import annotations

import pyarrow as pa

from commbench.core.plan import STRATEGY_SETTINGS

_TEXT, _WHOLE, _REAL = pa.string(), pa.int64(), pa.float64()
_SAMPLES = pa.list_(_REAL)

RUN_COLUMNS = {
    "run_id": _TEXT,
    "started_at": pa.timestamp("us", tz="UTC"),
    "label": _TEXT,
    "command": _TEXT,
    "source": _TEXT,
    "statistic": _TEXT,
    "planned_cases": _WHOLE,
    "outcome": _TEXT,
    "outcome_reason": _TEXT,
    "env": pa.map_(_TEXT, _TEXT),
    "expect_bit_s": _WHOLE,
    "suite": _TEXT,
    "suite_id": _TEXT,
    "log": _TEXT,
}
WORLD_COLUMNS = {
    "backend": _TEXT,
    "device": _TEXT,
    "world_size": _WHOLE,
    "pin": pa.bool_(),
    "threads": _WHOLE,
    "launcher": _TEXT,
}
SAMPLING_COLUMNS = {"iters": _WHOLE, "warmup": _WHOLE, "timeout_s": _REAL, "launches": _WHOLE}
CASE_COLUMNS = {
    "benchmark": _TEXT,
    "link": _TEXT,
    "size_bytes": _WHOLE,
    "requested_bytes": _WHOLE,
    "chunking": _TEXT,
    "chunk_bytes": _WHOLE,
    "dtype": _TEXT,
    "op": _TEXT,
    "root": _WHOLE,
    "algo": _TEXT,
    "mode": _TEXT,
    "ops_per_sample": _WHOLE,
    "compute": _TEXT,
    "model": _TEXT,
    "batch": _WHOLE,
    "seq": _WHOLE,
    "precision": _TEXT,
    "optimizer": _TEXT,
    "accumulate": _WHOLE,
    "compress": _TEXT,
    "bucket_view": pa.bool_(),
    "static_graph": pa.bool_(),
    "find_unused": pa.bool_(),
    "uneven_bytes": pa.list_(_WHOLE),
    "groups": _TEXT,
    "group_size": _WHOLE,
    **dict.fromkeys(STRATEGY_SETTINGS, _WHOLE),
    **dict.fromkeys(("recompute", "schedule", "sharding"), _TEXT),
    **dict.fromkeys(("offload", "sequence_parallel", "host_sum", "forward_only"), pa.bool_()),
    "between": _TEXT,
    "pair_round": _WHOLE,
    "in_place": pa.bool_(),
}
FACT_COLUMNS = {
    "params": _WHOLE,
    "bucket_bytes": pa.list_(_WHOLE),
    "compute_flop": _REAL,
    "steal_share": _REAL,
    "wire_bytes": _WHOLE,
    "predicted_s": _REAL,
    "compute_loss": _REAL,
    "transfer_slowdown": _REAL,
    "step_costs": _TEXT,
    "clock_error_s": _REAL,
    "memory_bytes": pa.list_(_WHOLE),
    "traffic": pa.list_(pa.struct({"collective": _TEXT, "calls": _WHOLE, "sent_bytes": _WHOLE})),
    "reported_s": _REAL,
    "checked": pa.bool_(),
}
RANK_COLUMNS = {
    "rank": _WHOLE,
    "host": _TEXT,
    "device_name": _TEXT,
    "interface": _TEXT,
    "cores": pa.list_(_WHOLE),
    "scheduler": _TEXT,
    "versions": pa.map_(_TEXT, _TEXT),
    "environment": pa.map_(_TEXT, _TEXT),
}
SAMPLE_COLUMNS = dict.fromkeys(("time_s", "compute_s", "comm_s"), _SAMPLES)

SCHEMA = pa.schema(
    {
        "commbench_format": _WHOLE,
        **RUN_COLUMNS,
        **WORLD_COLUMNS,
        **SAMPLING_COLUMNS,
        "case_id": _WHOLE,
        "group_id": _WHOLE,
        "launch": _WHOLE,
        **CASE_COLUMNS,
        "emulated": pa.bool_(),
        "status": _TEXT,
        "reason": _TEXT,
        **FACT_COLUMNS,
        **RANK_COLUMNS,
        "group_index": _WHOLE,
        **SAMPLE_COLUMNS,
        # A map, so that a benchmark with other phases needs no other schema.
        "other_samples": pa.map_(_TEXT, _SAMPLES),
        "timeline": pa.list_(
            pa.struct({"step": _WHOLE, "name": _TEXT, "start_s": _REAL, "end_s": _REAL})
        ),
    }
)

TYPES = tuple(zip(SCHEMA.names, SCHEMA.types, strict=True))
_BROUGHT_BY = {
    2: (
        *("accumulate", "compress", "bucket_view", "static_graph", "find_unused", "uneven_bytes"),
        *("wire_bytes", "predicted_s", "compute_loss", "transfer_slowdown", "step_costs"),
    ),
    3: (
        *("env", "expect_bit_s", "suite", "suite_id", "launcher"),
        *("groups", "group_size", "group_index", "clock_error_s", "launches", "launch"),
    ),
    4: (*STRATEGY_SETTINGS, "memory_bytes", "traffic"),
    5: ("log", "between", "pair_round", "in_place", "reported_s", "checked"),
}
# The format that brought each column that format 1 lacks.
ADDED_IN = {name: version for version, names in _BROUGHT_BY.items() for name in names}
