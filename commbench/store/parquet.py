"""Writes runs as Parquet, and reads them back. Only a large import puts several in one file."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from commbench.core.case import Case
from commbench.core.results import IMPORTED, PREDICTED, CaseResult, Run
from commbench.store import formats, schema
from commbench.store.formats import UnreadableError
from commbench.store.tables import plain, write_table

# These are null in the file of an imported run, and have these placeholders in memory.
_NOT_IN_LOGS = {"pin": False, "threads": 1, "timeout_s": 0.0}
_OF_RUN = [*schema.RUN_COLUMNS, *schema.WORLD_COLUMNS, *schema.SAMPLING_COLUMNS]


def write_runs(runs: Sequence[Run], path: Path, replaces: bool = False) -> None:
    table = table_of(*runs)
    # Without samples there is little to compress, and setting zstd up for each column takes long.
    write_table(table, path, replaces, compression="zstd" if _has_samples(table) else "snappy")


def write_run(run: Run, path: Path) -> None:
    write_runs([run], path)


def _has_samples(table: pa.Table) -> bool:
    return bool(table["time_s"].null_count < len(table))


def table_of(*runs: Run) -> pa.Table:
    """Values of a run, a case or a rank are converted once, and then repeated for each row."""
    results = [(run, index, one) for run in runs for index, one in enumerate(run.results)]
    cases = {case: n for n, case in enumerate(dict.fromkeys(one.case for *_, one in results))}
    rank_counts = np.array([len(run.ranks) for run in runs])
    run_of_result = np.repeat(np.arange(len(runs)), [len(run.results) for run in runs])
    repeats = rank_counts[run_of_result]
    of_result = np.repeat(np.arange(len(results)), repeats)
    of_run = run_of_result[of_result]
    places = np.arange(len(of_result)) - (repeats.cumsum() - repeats)[of_result]
    of_case = np.array([cases[one.case] for *_, one in results], dtype=int)[of_result]
    ranks = [vars(rank) for run in runs for rank in run.ranks]
    columns = {
        **_columns(list(map(_of_run, runs)), of_run),
        **_columns(list(map(_of_case, cases)), of_case),
        **_columns([_of_result(*one) for one in results], of_result),
        **_columns(ranks, (rank_counts.cumsum() - rank_counts)[of_run] + places),
    }
    if not all(run.is_imported for run in runs) or any(one.samples for *_, one in results):
        columns |= _columns([row for run, _, one in results for row in _of_ranks(run, one)])
    nulls = cache(partial(pa.nulls, len(of_result)))
    arrays = [columns[name] if name in columns else nulls(kind) for name, kind in schema.TYPES]
    return pa.table(arrays, schema=schema.SCHEMA)


def _of_run(run: Run) -> dict[str, Any]:
    values = {name: getattr(run, name) for name in schema.RUN_COLUMNS if name != "source"}
    values |= {"commbench_format": formats.FORMAT_VERSION, **vars(run.world), **vars(run.sampling)}
    return values | dict.fromkeys(_NOT_IN_LOGS if run.is_imported else ())


def _columns(rows: Sequence[Mapping[str, Any]], order: Any = None) -> dict[str, pa.Array]:
    """Omits the columns that are entirely null, as most are."""
    rows = [{key: plain(value) for key, value in row.items() if value is not None} for row in rows]
    names = tuple(dict.fromkeys(name for row in rows for name in row))
    together = pa.array(rows, _struct_of(names))
    together = together if order is None else together.take(order)
    return dict(zip(names, together.flatten(), strict=True))


@cache
def _struct_of(names: tuple[str, ...]) -> pa.DataType:
    return pa.struct(list(map(schema.SCHEMA.field, names)))


def _of_case(case: Case) -> dict[str, Any]:
    return _pick(case.settings, schema.CASE_COLUMNS) | {"emulated": case.emulated}


def _of_result(run: Run, case_id: int, result: CaseResult) -> dict[str, Any]:
    return {
        **_pick(vars(result), schema.RESULT_COLUMNS),
        **vars(result.facts),
        "case_id": case_id,
        "group_id": result.group,
        "source": run.source_of(result),
    }


def _of_ranks(run: Run, result: CaseResult) -> Iterator[dict[str, Any]]:
    groups = run.groups_in(result) if result.case.is_grouped else {}
    group_of = {rank: index for index, members in groups.items() for rank in members}
    for rank in range(len(run.ranks)):
        others = {name: values[rank] for name, values in result.samples.items()}
        yield {
            **{name: others.pop(name, None) for name in schema.SAMPLE_COLUMNS},
            "group_index": group_of.get(rank),
            "other_samples": others,
            "timeline": result.timelines[rank] if result.timelines else None,
        }


def runs_in(table: pa.Table, path: Path) -> list[Run]:
    version = table["commbench_format"][0].as_py()
    for name in sorted(set(schema.SCHEMA.names) - set(table.column_names)):
        if formats.ADDED_IN.get(name, 1) <= version:
            raise UnreadableError(f"damaged (the column {name} is missing)")
    return [formats.validated_run(one | {"path": path}, version) for one in _runs_in(table)]


def _runs_in(table: pa.Table) -> Iterator[dict[str, Any]]:
    """Each column is converted once for all runs, because a file can have a thousand."""
    numbers = table["run_id"].combine_chunks().dictionary_encode().indices.to_numpy()
    if (np.diff(numbers) < 0).any():
        raise UnreadableError("damaged (the rows of several runs are mixed)")
    edges = np.r_[0, np.flatnonzero(np.diff(numbers)) + 1, len(table)].tolist()
    firsts = _plain_rows(table, _OF_RUN, edges[:-1])
    counts = [first["world_size"] for first in firsts]
    spans = list(zip(edges, edges[1:], counts, strict=False))
    case_ids, ranks = table["case_id"].to_numpy(), table["rank"].to_numpy()
    for start, end, count in spans:
        check_rows(case_ids[start:end], ranks[start:end], count)
    rank_rows = [row for start, _, count in spans for row in range(start, start + count)]
    infos = iter(_plain_rows(table, list(schema.RANK_COLUMNS), rank_rows))
    results = iter(_results(table, [row for span in spans for row in range(*span)]))
    of_ranks = table.select([*schema.SAMPLE_COLUMNS, "other_samples", "timeline"])
    has_samples = _has_samples(table)
    for first, (start, end, count) in zip(firsts, spans, strict=True):
        own = list(islice(results, (end - start) // count))
        for index, result in enumerate(own if has_samples else ()):
            result |= _measured(of_ranks.slice(start + index * count, count))
        # Predicted rows have their own source; the run's is that of the other rows.
        source = min({result.pop("source") for result in own}, key=PREDICTED.__eq__)
        first |= _NOT_IN_LOGS if source == IMPORTED else {}
        yield {
            **_pick(first, schema.RUN_COLUMNS),
            "env": dict(first.get("env") or ()),
            "source": source,
            "world": _pick(first, schema.WORLD_COLUMNS),
            "sampling": _pick(first, schema.SAMPLING_COLUMNS),
            "ranks": [
                row | {name: dict(row[name]) for name in ("versions", "environment")}
                for row in islice(infos, count)
            ],
            "results": own,
        }


def check_rows(case_ids: NDArray[Any], ranks: NDArray[Any], count: int) -> None:
    # Results that have lost some of their ranks would be plausible but wrong.
    if not 0 < count <= len(ranks) or len(ranks) % count:
        raise UnreadableError("damaged (rows are missing)")
    case_ids, ranks = case_ids.reshape(-1, count), ranks.reshape(-1, count)
    in_order = (ranks == ranks[0]).all() and (np.diff(ranks[0]) > 0).all()
    if not in_order or (case_ids != case_ids[:, :1]).any():
        raise UnreadableError("damaged (rows are missing or out of order)")


def _results(table: pa.Table, rows: Sequence[int]) -> Iterator[dict[str, Any]]:
    cases: dict[str, Case] = {}
    blank = dict.fromkeys(_in(table, schema.CASE_COLUMNS))
    for settings, facts, result in zip(
        _filled_rows(table, schema.CASE_COLUMNS, rows),
        _filled_rows(table, schema.FACT_COLUMNS, rows),
        _plain_rows(table, [*schema.RESULT_COLUMNS, "group_id", "source"], rows),
        strict=True,
    ):
        # The logs of a cluster repeat a few cases.
        if (key := repr(tuple(settings.values()))) not in cases:
            cases[key] = formats.validated_case(blank | settings)
        yield result | {"case": cases[key], "facts": facts, "group": result["group_id"]}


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


def _plain_rows(table: pa.Table, names: Iterable[str], rows: Sequence[int]) -> list[dict[str, Any]]:
    blank = dict.fromkeys(_in(table, names))
    return [blank | row for row in _filled_rows(table, blank, rows)]


def _filled_rows(
    table: pa.Table, names: Iterable[str], rows: Sequence[int]
) -> list[dict[str, Any]]:
    """Without the columns that are entirely null, as most are."""
    filled = [name for name in _in(table, names) if table[name].null_count < len(table)]
    if not filled:
        return [{} for _ in rows]
    return list(table.select(filled).take(np.array(rows)).to_pylist())


def _in(table: pa.Table, names: Iterable[str]) -> list[str]:
    present = set(table.column_names)
    return [name for name in names if name in present]


def _pick(row: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: row[name] for name in names if name in row}
