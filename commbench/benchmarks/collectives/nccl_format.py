"""Runs in the layout of nccl-tests, for scripts that read its logs."""

import re
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from operator import attrgetter

from commbench.analysis.summary import rows_of_kind, summarize_run
from commbench.benchmarks.collectives.summary import CollectiveSummary
from commbench.core.collective import DTYPES
from commbench.core.collectives import COLLECTIVES, NCCL_TESTS_NAMES
from commbench.core.errors import UsageError
from commbench.core.grouping import group_by
from commbench.core.results import Run
from commbench.text.wording import counted, note, printable

_START = "{:>12}  {:>12}  {:>8}  {:>6}  {:>6}"
_HALF = "  {:>7}  {:>6}  {:>6}  {:>6}"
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
    keys = ("run_id", "source", "backend", "device", "link", "algo", "mode", "statistic")
    yield f"# Collective test starting: {program}"
    yield "# commbench: " + " ".join(f"{key}={_word(first.value(key))}" for key in keys)
    yield (
        f"# nThread 1 nGpus 1 minBytes {min(sizes)} maxBytes {max(sizes)} "
        f"validation: {int(bool(first.checked))}"
    )
    if first.case.in_place is None:
        yield "# One placement was timed, and both halves of a row repeat it."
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
        rates = [row.busbw_gb_s or 0 for row in timed]
        yield f"# Avg bus bandwidth    : {statistics.fmean(rates or [0]):g} "
        yield from ("#", f"# Collective test concluded: {program}")
    yield ""


def _row_lines(timed: Sequence[CollectiveSummary], ranks: int) -> Iterator[str]:
    by_case = group_by(timed, attrgetter("case.size_bytes", "case.dtype", "case.op", "case.root"))
    for (size_bytes, dtype, op, root), halves in by_case.items():
        parts = ranks if COLLECTIVES[halves[0].case.benchmark].sharded else 1
        count = size_bytes // DTYPES[dtype].size_bytes // parts
        start = size_bytes, count, _TYPES.get(dtype, dtype), _word(op or "none")
        both = halves * 2 if halves[0].case.in_place is None else halves
        yield _START.format(*start, -1 if root is None else root) + "".join(map(_half, both))


def _half(row: CollectiveSummary) -> str:
    time_us = 1e6 * (row.time_s or 0)
    digits = 0 if time_us >= 1e5 else 1 if time_us >= 1e4 else 2
    rates = (f"{rate or 0:.2f}" for rate in (row.algbw_gb_s, row.busbw_gb_s))
    return _HALF.format(f"{time_us:.{digits}f}", *rates, 0 if row.checked else "N/A")


def _word(text: str) -> str:
    return "_".join(printable(text).split()) or "unknown"
