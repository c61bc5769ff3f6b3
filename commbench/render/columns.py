"""The columns of each kind of table. Widths are fixed, so that rows can appear one by one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from commbench.analysis.summary import Summary
from commbench.core.collectives import BARRIER
from commbench.core.plan import TUNE, Case
from commbench.core.units import format_bytes, format_seconds, significant
from commbench.render.wording import chunk_name, chunk_title

ABSENT = "-"


@dataclass(frozen=True)
class Column:
    title: str
    width: int
    cell: Callable[[Case, Summary], str]
    # Whether a row that has no figures still shows this column.
    names_case: bool = False


def _figure(title: str, width: int, key: str, show: Callable[[float], str]) -> Column:
    def cell(case: Case, row: Summary) -> str:
        value = getattr(row, key)
        return ABSENT if value is None else show(value)

    return Column(title, width, cell)


def _seconds(title: str, key: str) -> Column:
    # Only exposed time can have a sign.
    return _figure(title, max(len(title), 8 if key == "exposed_s" else 7), key, format_seconds)


def _bandwidth(value: float) -> str:
    return significant(value) if value >= 0.001 else f"{value:.1e}"


def time_interval(row: Summary) -> str:
    if row.time_s is None or row.time_lo_s is None or row.time_hi_s is None:
        return ABSENT
    below, above = 1 - row.time_lo_s / row.time_s, row.time_hi_s / row.time_s - 1
    digits = 1 if max(below, above) < 0.0995 else 0
    return f"-{below:.{digits}%}/+{above:.{digits}%}"


def _overlap(case: Case, row: Summary) -> str:
    if row.overlap is None:
        return ABSENT
    return f"{row.overlap:z.0%}" + ("?" if row.overlap_uncertain else " ")


def _overlap_interval(case: Case, row: Summary) -> str:
    if row.overlap_lo is None or row.overlap_hi is None:
        return ABSENT
    return f"{100 * row.overlap_lo:z.0f}..{row.overlap_hi:z.0%}"


_LINK = Column("link", 8, lambda case, row: case.link + "*" * case.emulated, names_case=True)
_SIZE = Column("size", 9, lambda case, row: format_bytes(case.size_bytes), names_case=True)
_CHUNK = Column("chunk", 9, lambda case, row: chunk_name(case), names_case=True)
_CAP = Column("cap", 9, _CHUNK.cell, names_case=True)
_TIME_INTERVAL = Column("95% CI", 11, lambda case, row: time_interval(row))
_ROUNDS = _figure("n", 4, "samples", lambda count: str(count or ABSENT))
_OVERLAP = (
    _seconds("exposed", "exposed_s"),
    Column("overlap", 7, _overlap),
    Column("95% CI", 11, _overlap_interval),
)
_PARTS = (_seconds("compute", "compute_s"), _seconds("comm", "comm_s"))
_STANDING = Column("", 4, lambda case, row: "best" if row.best else "tie" if row.ties_best else "")
_ALGBW = _figure("algbw GB/s", 10, "algbw_gb_s", _bandwidth)
_BUSBW = _figure("busbw GB/s", 10, "busbw_gb_s", _bandwidth)

_COLLECTIVE = (
    (
        *(_LINK, _SIZE, _CHUNK, _seconds("time", "time_s"), _TIME_INTERVAL),
        *(_ALGBW, _BUSBW, _ROUNDS, _STANDING),
    ),
)
_COLLECTIVE_OVERLAP = (
    (_LINK, _CHUNK, _seconds("time", "time_s"), _TIME_INTERVAL, *_OVERLAP, _ROUNDS, _STANDING),
    (_LINK, _CHUNK, _figure("chunks", 7, "chunks", str), *_PARTS),
)
_THROUGHPUT = _figure("samples/s", 9, "samples_per_s", significant)
_SENT = _figure("sent", 9, "sent_bytes", format_bytes)
_MEMORY = _figure("peak memory", 11, "peak_memory_bytes", format_bytes)
_STEP = (
    (
        *(_LINK, _CAP, _figure("buckets", 7, "buckets", str)),
        *(_seconds("step", "time_s"), _TIME_INTERVAL),
        *(_THROUGHPUT, _ROUNDS, _STANDING),
    ),
    (_LINK, _CAP, *_PARTS, *_OVERLAP, _figure("timeline", 8, "timeline_overlap", "{:.0%}".format)),
    (
        *(_LINK, _CAP, _seconds("forward", "forward_s")),
        *(_seconds("backward", "backward_s"), _seconds("optimizer", "optimizer_s")),
        *(_SENT, _MEMORY),
    ),
)
_RECOMMENDED = Column("", 11, lambda case, row: "recommended" if row.recommended else "")
_TUNE = (
    (
        *(_LINK, _CAP, _figure("buckets", 7, "buckets", str), _seconds("predicted", "predicted_s")),
        *(_seconds("measured", "time_s"), _TIME_INTERVAL),
        *(_ROUNDS, _RECOMMENDED),
    ),
)
_BARRIER = ((_LINK, _seconds("time", "time_s"), _TIME_INTERVAL, _ROUNDS),)
_EXPECTED = _figure("expected", 10, "expect_share", "{:.1%}".format)


def tables_for(case: Case, expects: bool, several_algos: bool) -> Sequence[Sequence[Column]]:
    """To fit 80 columns, groups and algorithms take the link's place, and a share algbw's."""
    tables: Sequence[Sequence[Column]]
    if case.is_strategy:
        return _strategy_tables(case)
    if case.is_step:
        tables = _TUNE if case.benchmark == TUNE else _STEP
    elif case.benchmark == BARRIER:
        tables = _BARRIER
    else:
        tables = _COLLECTIVE_OVERLAP if case.measures_overlap else _COLLECTIVE
    if expects and tables is _COLLECTIVE:
        swapped = {_ALGBW: _BUSBW, _BUSBW: _EXPECTED}
        tables = [[swapped.get(column, column) for column in tables[0]]]
    elif expects and case.measures_overlap:
        tables = [*tables[:-1], [*tables[-1], _EXPECTED]]
    naming = [*["group"] * bool(case.groups), *["algo"] * several_algos]
    first = Column(" ".join(naming), 8, partial(_naming_cell, naming), names_case=True)
    return [[first, *columns[1:]] for columns in tables] if naming else tables


def _strategy_tables(case: Case) -> Sequence[Sequence[Column]]:
    naming = _LINK, Column(chunk_title(case), 11, _CHUNK.cell, names_case=True)
    parts = (*_PARTS, *_OVERLAP)
    if case.is_pipelined:
        bubble = _figure("bubble", 7, "bubble", "{:.2f}".format)
        theory = _figure("theory", 7, "bubble_theory", "{:.2f}".format)
        parts = (_PARTS[0], _OVERLAP[0], bubble, Column("95% CI", 11, _bubble_interval), theory)
    step = _seconds("step", "time_s"), _TIME_INTERVAL
    return (
        (*naming, *step, _THROUGHPUT, _MEMORY, _ROUNDS, _STANDING),
        (*naming, *parts),
        (*naming, _SENT, Column("by collective (calls)", 0, _traffic)),
    )


def _bubble_interval(case: Case, row: Summary) -> str:
    return ABSENT if row.bubble_lo is None else f"{row.bubble_lo:.2f}..{row.bubble_hi:.2f}"


def _traffic(case: Case, row: Summary) -> str:
    calls = row.calls_by_collective or {}
    sent = (row.sent_by_collective or {}).items()
    return (
        "\n".join(f"{name} {format_bytes(size)} ({calls[name]})" for name, size in sent) or ABSENT
    )


def _naming_cell(naming: Sequence[str], case: Case, row: Summary) -> str:
    names = {"group": str(case.group_index), "algo": case.algo}
    return " ".join(names[one] for one in naming) + "*" * case.emulated
