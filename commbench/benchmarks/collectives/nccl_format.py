"""Runs in the layout of nccl-tests, for scripts that read its logs."""

import re
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from operator import attrgetter

from commbench.analysis.summary import rows_of_kind, summarize_run
from commbench.benchmarks.collectives.case import RING
from commbench.benchmarks.collectives.summary import CollectiveSummary
from commbench.core.collective import DTYPES
from commbench.core.collectives import COLLECTIVES, NCCL_TESTS_NAMES
from commbench.core.errors import UsageError
from commbench.core.grouping import group_by
from commbench.core.results import Run
from commbench.text.wording import counted, note, printable

_START = "{:>12}  {:>12}  {:>8}  {:>6}  {:>6}"
_HALF = "  {:>7}  {:>6}  {:>6}  {:>6}"
MEAN_OVER_RANKS, NOT_TIMED = "mean-over-ranks", "N/A"
_TYPES = {"float32": "float", "float64": "double", "float16": "half"}


def nccl_tests_lines(runs: Sequence[Run]) -> list[str]:
    tests = [(run, rows) for run in runs for rows in tests_of(run)]
    reason = "that layout has only whole messages of its own collectives, timed with no compute"
    if not tests:
        raise UsageError(f"--format nccl-tests: nothing to print, because {reason}.")
    if left := sum(len(summarize_run(run)) for run in runs) - sum(len(rows) for _, rows in tests):
        note(f"Left out {counted(left, 'case')}: {reason}.")
    return [line for test in tests for line in layout_lines(*test)]


def tests_of(run: Run) -> list[list[CollectiveSummary]]:
    """The layout can only represent whole messages of its own collectives, with no compute."""
    tests: dict[Hashable, list[CollectiveSummary]] = defaultdict(list)
    for row in rows_of_kind(run, CollectiveSummary):
        is_plain = row.case.chunking == "none" and not row.case.compute and row.status != "skipped"
        has_type = row.case.dtype in DTYPES or row.status != "ok"
        if row.case.benchmark in NCCL_TESTS_NAMES and is_plain and has_type:
            tests[
                row.case.benchmark,
                row.case.link,
                row.case.algo,
                row.case.groups,
                row.case.group_index,
            ].append(row)
    return list(tests.values())


def layout_lines(run: Run, rows: Sequence[CollectiveSummary]) -> Iterator[str]:
    first, program = rows[0], f"{NCCL_TESTS_NAMES[rows[0].case.benchmark]}_perf"
    ranks = first.group_ranks or range(len(run.ranks))
    timed = [row for row in rows if row.time_s]
    sizes = [row.case.size_bytes for row in timed] or [0]
    keys = ("run_id", "source", "backend", "device", "link", "algo", "mode")
    origin = {key: first.value(key) for key in keys}
    origin["statistic"] = first.statistic if run.is_imported else MEAN_OVER_RANKS
    yield f"# Collective test starting: {program}"
    yield "# commbench: " + " ".join(f"{key}={_word(text)}" for key, text in origin.items())
    yield (
        f"# nThread 1 nGpus 1 minBytes {min(sizes)} maxBytes {max(sizes)} "
        f"validation: {int(bool(first.checked))}"
    )
    yield from ("#", "# Using devices")
    for place, rank in enumerate(run.ranks[number] for number in ranks):
        index = re.search(r":([0-9]+)\)$", rank.device_name)
        group = place // (first.case.group_size or len(ranks))
        yield (
            f"#  Rank {place:2} Group {group:2} Pid {0:6} on {_word(rank.host):>10} "
            f"device {index[1] if index else 0:>2} [0x00] {printable(rank.device_model)}"
        )
    yield from ("#", f"#{'out-of-place':>74}{'in-place':>31}")
    names, units = ("size", "count", "type", "redop", "root"), ("(B)", "(elements)", "", "", "")
    yield "#" + _START.format(*names)[1:] + 2 * _HALF.format("time", "algbw", "busbw", "#wrong")
    yield "#" + _START.format(*units)[1:] + 2 * _HALF.format("(us)", "(GB/s)", "(GB/s)", "")
    yield from _row_lines(timed, first.case.group_size or len(ranks))
    for row in rows:
        if row.status != "ok":
            text = printable(f"{row.status} at {row.case.size_bytes} bytes: {row.reason}")
            yield f"# {text}" if row.status == "wrong" else f" .. Test failure: {text}"
    # As in nccl-tests, a test that did not finish has no footer.
    if all(row.status != "failed" for row in rows) and (run.outcome == "complete" or run.log):
        wrong = sum(row.status == "wrong" for row in rows)
        yield f"# Out of bounds values : {wrong} {'FAILED' if wrong else 'OK'}"
        rates = [_figures(row)[2] for row in timed]
        yield f"# Avg bus bandwidth    : {statistics.fmean(rates or [0]):g} "
        yield from ("#", f"# Collective test concluded: {program}")
    yield ""


def _row_lines(timed: Sequence[CollectiveSummary], ranks: int) -> Iterator[str]:
    by_case = group_by(timed, attrgetter("case.size_bytes", "case.dtype", "case.op", "case.root"))
    for (size_bytes, dtype, op, root), halves in by_case.items():
        parts = ranks if COLLECTIVES[halves[0].case.benchmark].sharded else 1
        count = size_bytes // DTYPES[dtype].size_bytes // parts
        start = size_bytes, count, _TYPES.get(dtype, dtype), _word(op or "none")
        by_placement = {_is_in_place(row): row for row in halves}
        both = map(by_placement.get, (False, True))
        yield _START.format(*start, -1 if root is None else root) + "".join(map(_half, both))


def _is_in_place(row: CollectiveSummary) -> bool:
    case = row.case
    if row.run.is_imported:
        return bool(case.in_place)
    if case.algo == RING and case.collective.second_buffer == "none":
        return True
    return not case.second_buffer_bytes(row.world.world_size, row.world.backend)


def _figures(row: CollectiveSummary) -> tuple[float, float, float]:
    """The time and both bandwidths. nccl-tests takes the mean over ranks, and not the slowest."""
    samples = row.result.samples.get("time_s")
    time_s = row.time_s if samples is None else statistics.median(samples.mean(axis=0))
    scale = row.time_s / time_s
    return time_s, scale * (row.algbw_gb_s or 0), scale * (row.busbw_gb_s or 0)


def _half(row: CollectiveSummary | None) -> str:
    if row is None:
        return _HALF.format(*4 * [NOT_TIMED])
    time_s, *rates = _figures(row)
    digits = 0 if time_s >= 0.1 else 1 if time_s >= 0.01 else 2
    cells = f"{1e6 * time_s:.{digits}f}", *(f"{rate:.2f}" for rate in rates)
    return _HALF.format(*cells, 0 if row.checked else "N/A")


def _word(text: str) -> str:
    return "_".join(printable(text).split()) or "unknown"
