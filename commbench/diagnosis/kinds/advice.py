"""Advice from the collectives' curves: sizes, chunks and collectives to avoid or to prefer."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import takewhile

from commbench.analysis.summary import rows_of_kind
from commbench.benchmarks.collectives.summary import CollectiveSummary
from commbench.core.collectives import COLLECTIVES
from commbench.core.grouping import group_by
from commbench.core.units import KIB, NATIVE
from commbench.diagnosis.evidence import Evidence
from commbench.diagnosis.kind import Finding, Findings, Kind
from commbench.text.numbers import format_bytes, format_seconds, significant

DIP_SHARE, COLLAPSE_SHARE = 0.75, 0.6
SLOWER_RATIO = 1.15
# Below this size, times are dominated by latency, and protocol switches matter little.
LEAST_ADVISED_BYTES = 64 * KIB
# All-reduce does at least as much work as each of these.
_LESSER = ("reduce-scatter", "allgather", "reduce", "broadcast")
BANDWIDTH_DIP = Kind(
    "bandwidth-dip",
    "Dips in bandwidth",
    90,
    "Avoid buckets and chunks of those sizes. With NCCL, try other values of NCCL_PROTO and "
    "NCCL_ALGO; on CPUs, a message may have outgrown a cache.",
    fault=False,
)
BANDWIDTH_COLLAPSE = Kind(
    "bandwidth-collapse",
    "Bandwidth that collapses at large sizes",
    32,
    "Look for congestion and dropped packets in the switches' counters, and check flow control "
    "(PFC and ECN) on RoCE. Compare NCCL_ALGO=Ring with Tree, and test the links with commbench "
    "pairs.",
)
CHUNKING_GAIN = Kind(
    "chunking-gain",
    "Chunks that beat the whole message",
    91,
    "Split such messages into chunks of that size, start them all, and then wait.",
    fault=False,
)
SLOW_COLLECTIVE = Kind(
    "slow-collective",
    "Collectives slower than all-reduce",
    92,
    "The library's algorithm for it is poor here. Try --algo ring, or use all-reduce instead.",
    fault=False,
)


def _rows(evidence: Evidence) -> Iterator[CollectiveSummary]:
    return (row for run in evidence.healthy_runs for row in rows_of_kind(run, CollectiveSummary))


def _whole_messages(evidence: Evidence) -> Iterator[CollectiveSummary]:
    for row in _rows(evidence):
        is_plain = row.case.chunking == "none" and row.case.benchmark in COLLECTIVES
        # A log's time is a mean of many iterations; ours needs enough of them for an interval.
        is_firm = row.run.is_imported or row.time_lo_s
        if is_plain and is_firm and row.busbw_gb_s and row.case.size_bytes >= LEAST_ADVISED_BYTES:
            yield row


def _least_s(row: CollectiveSummary) -> float:
    return row.time_lo_s or row.time_s or 0.0


def _most_s(row: CollectiveSummary) -> float:
    return row.time_hi_s or row.time_s or 0.0


def _curve(row: CollectiveSummary) -> Hashable:
    case = row.case
    return (
        row.run,
        case.benchmark,
        case.link,
        case.algo,
        case.dtype,
        case.op,
        case.groups,
        case.group_index,
    )


@BANDWIDTH_DIP.in_cluster
def _dips(evidence: Evidence) -> Findings:
    for curve in group_by(_whole_messages(evidence), _curve).values():
        by_size = group_by(curve, lambda row: row.case.size_bytes)
        # The faster of in-place and out-of-place is used, so that one outlier is not a dip.
        rows = [min(by_size[size], key=_least_s) for size in sorted(by_size)]
        dipped, peak = [], rows[0]
        for row in rows:
            if row.case.size_bytes / _least_s(row) < DIP_SHARE * _least_rate(peak):
                dipped.append((row, peak))
            peak = max(peak, row, key=_least_rate)
        if collapse := _collapse(rows, dipped):
            yield collapse
        elif dipped:
            low, before = min(dipped, key=lambda two: two[0].busbw_gb_s / two[1].busbw_gb_s)
            sizes = dict.fromkeys(format_bytes(dipped[end][0].case.size_bytes) for end in (0, -1))
            verb = "falls, and does not recover," if dipped[-1][0] is rows[-1] else "dips"
            message = (
                f"{low.case.benchmark} in {low.run.name} {verb} at {' to '.join(sizes)}: "
                f"{_rate_at(low)}, after {_rate_at(before)}."
            )
            yield BANDWIDTH_DIP.finding(message, low.run)


def _collapse(
    rows: Sequence[CollectiveSummary], dipped: Sequence[tuple[CollectiveSummary, CollectiveSummary]]
) -> Finding | None:
    """On CPUs, large messages are slower because they outgrow a cache."""
    if rows[0].world.on_cpu or not dipped:
        return None
    peak = dipped[-1][1]
    last = list(
        takewhile(lambda row: row.busbw_gb_s < COLLAPSE_SHARE * peak.busbw_gb_s, rows[::-1])
    )
    if len(last) < 2 or last[0] is not dipped[-1][0]:
        return None
    message = (
        f"{peak.case.benchmark} in {peak.run.name} reaches {_rate_at(peak)}, but falls to "
        f"{_rate_at(last[-1])} and never recovers: {_rate_at(last[0])}."
    )
    return BANDWIDTH_COLLAPSE.finding(message, peak.run)


def _least_rate(row: CollectiveSummary) -> float:
    return row.case.size_bytes / _most_s(row)


def _rate_at(row: CollectiveSummary) -> str:
    return f"{significant(row.busbw_gb_s)} GB/s at {format_bytes(row.case.size_bytes)}"


@CHUNKING_GAIN.in_cluster
def _chunk_gains(evidence: Evidence) -> Findings:
    for row in _rows(evidence):
        if (case := row.case).chunk_bytes and row.busbw_gb_s and (row.gain_lo or 0) > 0:
            message = (
                f"{case.benchmark} of {format_bytes(case.size_bytes)} in {row.run.name} takes "
                f"{row.gain:.0%} less time in chunks of {format_bytes(case.chunk_bytes)} "
                "than whole."
            )
            yield CHUNKING_GAIN.finding(message, row.run)


def _setting(row: CollectiveSummary) -> Hashable:
    run, case = row.run, row.case
    where = tuple(run.hosts) or run.run_id, run.ranks[0].device_model, run.world, *run.env.items()
    groups = case.groups, case.group_size, case.group_index
    return where, groups, case.link, case.mode, case.dtype, row.statistic


@SLOW_COLLECTIVE.in_cluster
def _slower_collectives(evidence: Evidence) -> Findings:
    rows = (
        one
        for one in _whole_messages(evidence)
        if one.case.algo == NATIVE and not one.case.in_place
    )
    for alike in group_by(rows, _setting).values():
        full = {row.case.size_bytes: row for row in alike if row.case.benchmark == "allreduce"}
        for name in _LESSER:
            lesser = {row.case.size_bytes: row for row in alike if row.case.benchmark == name}
            size = max(lesser.keys() & full.keys(), default=0)
            if size and _least_s(row := lesser[size]) > SLOWER_RATIO * _most_s(full[size]):
                message = (
                    f"{name} of {format_bytes(size)} in {row.run.name} takes "
                    f"{format_seconds(row.time_s)}, and allreduce, which does more, "
                    f"{format_seconds(full[size].time_s)}."
                )
                yield SLOW_COLLECTIVE.finding(message, row.run, full[size].run)
