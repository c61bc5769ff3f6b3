"""Findings that are not faults, but that can improve performance."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import partial

from commbench.analysis.findings import Finding, run_name
from commbench.analysis.summary import rows_of_kind
from commbench.benchmarks.collectives.summary import CollectiveSummary
from commbench.benchmarks.collectives.table import COLLECTIVES
from commbench.core.results import Run
from commbench.core.units import KIB
from commbench.text.numbers import format_bytes, format_seconds, significant

DIP_SHARE = 0.75
SLOWER_RATIO = 1.15
# Below this size, times are dominated by latency, and protocol switches matter little.
LEAST_ADVISED_BYTES = 64 * KIB
# All-reduce does at least as much work as each of these.
_LESSER = ("reduce-scatter", "allgather", "reduce", "broadcast")
_advice = partial(Finding, fault=False)


def advice(runs: Sequence[Run]) -> Iterator[Finding]:
    for run in runs:
        yield from _dips(run)
        yield from _chunk_gains(run)
    yield from _slower_collectives(runs)


def _whole_messages(run: Run) -> Iterator[CollectiveSummary]:
    for row in rows_of_kind(run, CollectiveSummary):
        is_plain = row.case.chunking == "none" and row.case.benchmark in COLLECTIVES
        # A log's time is a mean of many iterations; ours needs enough of them for an interval.
        is_firm = run.is_imported or row.time_lo_s
        if is_plain and is_firm and row.busbw_gb_s and row.case.size_bytes >= LEAST_ADVISED_BYTES:
            yield row


def _least_s(row: CollectiveSummary) -> float:
    return row.time_lo_s or row.time_s or 0.0


def _most_s(row: CollectiveSummary) -> float:
    return row.time_hi_s or row.time_s or 0.0


def _dips(run: Run) -> Iterator[Finding]:
    curves: dict[Hashable, dict[int, list[CollectiveSummary]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for row in _whole_messages(run):
        curve = (
            row.case.benchmark,
            row.case.link,
            row.case.algo,
            row.case.dtype,
            row.case.op,
            row.case.groups,
            row.case.group_index,
        )
        curves[curve][row.case.size_bytes].append(row)
    for by_size in curves.values():
        # The faster of in-place and out-of-place is used, so that one outlier is not a dip.
        rows = [min(by_size[size], key=_least_s) for size in sorted(by_size)]
        dipped, peak = [], rows[0]
        for row in rows:
            if row.case.size_bytes / _least_s(row) < DIP_SHARE * peak.case.size_bytes / _most_s(
                peak
            ):
                dipped.append((row, peak))
            peak = max(peak, row, key=lambda one: one.case.size_bytes / _most_s(one))
        if dipped:
            low, before = min(dipped, key=lambda two: _rate(two[0]) / _rate(two[1]))
            sizes = dict.fromkeys(format_bytes(dipped[end][0].case.size_bytes) for end in (0, -1))
            yield _advice(
                "bandwidth-dip",
                tuple(run.hosts),
                f"{low.case.benchmark} in {run_name(run)} dips at {' to '.join(sizes)}: "
                f"{significant(_rate(low))} GB/s at {format_bytes(low.case.size_bytes)}, after "
                f"{significant(_rate(before))} GB/s at {format_bytes(before.case.size_bytes)}.",
                "Avoid buckets and chunks of those sizes. With NCCL, try other values of "
                "NCCL_PROTO and NCCL_ALGO; on CPUs, a message may have outgrown a cache.",
                run_ids=(run.run_id,),
            )


def _rate(row: CollectiveSummary) -> float:
    return row.busbw_gb_s or 0.0


def _chunk_gains(run: Run) -> Iterator[Finding]:
    for row in rows_of_kind(run, CollectiveSummary):
        if row.case.chunk_bytes and row.busbw_gb_s and row.gain and (row.gain_lo or 0) > 0:
            yield _advice(
                "chunking-gain",
                tuple(run.hosts),
                f"{row.case.benchmark} of {format_bytes(row.case.size_bytes)} in {run_name(run)} "
                f"takes {row.gain:.0%} less time in chunks of {format_bytes(row.case.chunk_bytes)} "
                "than whole.",
                "Split such messages into chunks of that size, start them all, and then wait.",
                run_ids=(run.run_id,),
            )


def _slower_collectives(runs: Sequence[Run]) -> Iterator[Finding]:
    alike: dict[Hashable, dict[str, dict[int, tuple[Run, CollectiveSummary]]]] = defaultdict(dict)
    for run in runs:
        for row in (
            one for one in _whole_messages(run) if one.case.benchmark in (*_LESSER, "allreduce")
        ):
            setting = (
                *(tuple(run.hosts) or run.run_id, run.ranks[0].device_model, run.world),
                *(tuple(run.env.items()), row.case.link),
                *(
                    row.case.mode,
                    row.statistic,
                    row.case.dtype,
                    row.case.groups,
                    row.case.group_size,
                    row.case.group_index,
                ),
            )
            if row.case.algo == "native" and not row.case.in_place:
                alike[setting].setdefault(row.case.benchmark, {})[row.case.size_bytes] = run, row
    for by_name in alike.values():
        for name in _LESSER:
            if shared := by_name.get(name, {}).keys() & by_name.get("allreduce", {}).keys():
                (run, row), (other, full) = (by_name[n][max(shared)] for n in (name, "allreduce"))
                if _least_s(row) > SLOWER_RATIO * _most_s(full):
                    yield _advice(
                        "slow-collective",
                        tuple(run.hosts),
                        f"{name} of {format_bytes(row.case.size_bytes)} in {run_name(run)} takes "
                        f"{format_seconds(row.time_s or 0)}, and allreduce, which does more, "
                        f"{format_seconds(full.time_s or 0)}.",
                        "The library's algorithm for it is poor here. Try --algo ring, or use "
                        "all-reduce instead.",
                        run_ids=tuple(dict.fromkeys((run.run_id, other.run_id))),
                    )
