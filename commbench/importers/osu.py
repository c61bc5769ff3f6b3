"""Reads the tests in a log of OSU's collective and point-to-point benchmarks."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from commbench.benchmarks.barrier.spec import BARRIER
from commbench.benchmarks.collectives.case import BACK_TO_BACK, ISOLATED, ONE_WAY, PING_PONG
from commbench.core.device import CPU, GPU
from commbench.core.errors import InputError
from commbench.importers.log_text import Lines, comment_of, streams_of, without_prefix
from commbench.importers.logged import (
    CUT_OFF,
    WHOLE,
    Hints,
    LogFormat,
    LoggedTest,
    Setup,
    failure_in,
    logged_case,
    places_of,
    rank_count,
)

STATISTIC = "mean-over-ranks"
_TITLE = re.compile(
    r"OSU (?P<library>MPI|[NR]CCL)(?:-(?P<device>\S+))? (?P<nonblocking>Non-blocking )?"
    r"(?P<name>.*?)(?: Latency)? Test(?: v(?P<version>\S+))?"
)
# Intel MPI lists the ranks when I_MPI_DEBUG is set.
_RANK = re.compile(rf"MPI startup\(\):\s+(?:(Rank)\s+Pid|({WHOLE})\s+{WHOLE}\s+(\S+))")
_COLUMN = re.compile(r"Size|Iterations|Validation|[A-Z][\w. ]*\((?:us|%|MB/s)\)")
_BARE = re.compile(r"\s*+(?:OSU |Datatype:|(?:Size|Avg Latency|Overall)\b.*\((?:us|MB/s)\))")
# A launcher's command line that names two hosts.
_PAIR = re.compile(r"\s(?:-H|--?hosts?|-w|--nodelist)[ =]([\w.-]+)(?::1)?,([\w.-]+)(?::1)?\s.*osu_")
_TIMES = ("Pure Comm.(us)", "Avg Latency(us)", "Latency (us)", "Latency(us)")
_RATES = ("Bandwidth (MB/s)", "Bi-Bandwidth (MB/s)")
# OSU prints two decimals, so fewer mean that the line was cut.
_TIME = re.compile(r"[0-9]{1,16}\.[0-9]{2,9}")
_ROW = re.compile(r"\s*[0-9][0-9.]*(?:\s+(?:[0-9][0-9.]*|Pass|Fail))*\s*")
_FIGURE = re.compile(r"\s{3}[0-9]+\.[0-9]{2}(?![0-9])")
_OF_NCCL = re.compile(r"[0-9]\s+[0-9]+\s+[a-z]")
_USUAL_END = "1048576"
# Our name and the program's.
_COLLECTIVES = {
    "All-to-All Personalized Exchange": ("alltoall", "alltoall"),
    "All-to-All": ("alltoall", "alltoall"),
    "Broadcast": ("broadcast", "bcast"),
    "Reduce_scatter": ("reduce-scatter", "reduce_scatter"),
    "Reduce_scatter_block": ("reduce-scatter", "reduce_scatter_block"),
    **{
        name: (name.lower(), name.lower())
        for name in ("Allreduce", "Allgather", "Reduce", "Gather", "Scatter", "Barrier")
    },
}
# The program, its mode, and the directions that its bandwidth adds up.
_PAIR_TESTS = {
    "Latency": ("latency", PING_PONG, 1),
    "Bandwidth": ("bw", ONE_WAY, 1),
    "Bi-Directional Bandwidth": ("bibw", BACK_TO_BACK, 2),
}
_COLLECTIVES |= {name: ("sendrecv", program) for name, (program, *_) in _PAIR_TESTS.items()}
_DTYPES = {"MPI_CHAR": "int8", "MPI_INT": "int32", "MPI_FLOAT": "float32"}


@dataclass
class OsuTable:
    """One test, as text."""

    line: int
    title: re.Match[str]
    hosts: dict[int, str]
    pair: tuple[str, ...]
    # Each row's line number and cells by name, with the type that the log last named.
    rows: list[tuple[int, dict[str, str]]] = field(default_factory=list)
    failure: str | None = None


def tables_in(text: str) -> Iterator[OsuTable]:
    return (table for lines in streams_of(text) for table in _tables_in(lines))


def _tables_in(lines: Lines) -> Iterator[OsuTable]:
    table, prefix, dtype = None, "", ""
    hosts: dict[int, str] = {}
    columns: list[str] = []
    pair: tuple[str, ...] = ()
    for number, line in lines:
        if found := _RANK.search(line):
            hosts = {} if found[1] else hosts | {int(found[2]): found[3]}
        elif found := _PAIR.search(line):
            pair = found.groups()
        elif comment := comment_of(line, _BARE):
            if title := _TITLE.match(comment[1]):
                yield from filter(None, [table])
                table = OsuTable(number, title, hosts, pair)
                hosts, pair, columns, dtype = {}, (), [], ""
            elif comment[1].startswith("Datatype:"):
                dtype = comment[1].removeprefix("Datatype:").strip(" .")
            elif re.search(r"\((?:us|MB/s)\)", comment[1]) and comment[1].startswith(
                ("Size", "Avg", "Overall")
            ):
                prefix, columns = comment[0], _COLUMN.findall(comment[1])
        elif table and (failure := failure_in(line)):
            # After the default largest size, a launcher's error is about a later step.
            if not (table.rows and table.rows[-1][1].get("Size") == _USUAL_END):
                table.failure = table.failure or failure
        elif table and columns and (cells := _cells(without_prefix(line, prefix), columns)):
            table.rows.append((number, cells | {"type": dtype}))
    yield from filter(None, [table])


def _cells(line: str, columns: Sequence[str]) -> dict[str, str] | None:
    """The cells of a complete or partial row. Other output can directly precede or follow it."""
    start = _ROW.match(line)
    words = start[0].split() if start else []
    if len(words) == len(columns):
        return dict(zip(columns, words, strict=True)) | {"whole": "yes"}
    is_torn = (start and start.end() == len(line)) or (
        _FIGURE.search(line) and not _OF_NCCL.search(line)
    )
    return {"whole": ""} if is_torn else None


def read_test(table: OsuTable, hints: Hints) -> LoggedTest:
    title, notes = table.title, list[str]()
    if title["name"] not in _COLLECTIVES:
        raise InputError(f"commbench has no collective like that of the {title[0]}")
    collective, program = _COLLECTIVES[title["name"]]
    if hints.collective not in (None, collective):
        notes.append(f"it shows {collective}, so --collective is not used")
    _, mode, directions = _PAIR_TESTS.get(title["name"], (None, ISOLATED, 0))
    hosts = table.hosts or dict(enumerate((table.pair or hints.hosts) if directions else ()))
    count = rank_count(hosts, hints, notes) if table.hosts or not directions else 2
    places = places_of({rank: (host, "") for rank, host in hosts.items()}, count, notes)
    backend = title["library"].lower()
    device = (title["device"] or (CPU if backend == "mpi" else GPU)).lower()
    versions = (("osu", title["version"]),) if title["version"] else ()
    program = f"i{program}" if title["nonblocking"] else program
    command = f"osu_{program}" if backend == "mpi" else f"osu_{backend}_{program}"
    test = LoggedTest(Setup(backend, device, STATISTIC, places, versions), command, notes=notes)
    kind = logged_case(collective, 0, None).collective
    algo = "non-blocking" if title["nonblocking"] else "native"
    case = partial(
        logged_case, collective, algo=algo, mode=mode, op="sum" if kind.reduces else None
    )
    # OSU gives the size per rank for sharded collectives, except for reduce-scatter.
    parts = len(places) if kind.sharded and not kind.reduces else 1
    unread, is_cut = [], True
    for line, cells in table.rows:
        size = "0" if kind is BARRIER else cells.get("Size", "")
        time = next((cells[name] for name in (*_TIMES, *_RATES) if name in cells), "")
        is_cut = not (
            cells["whole"] and re.fullmatch("[0-9]{1,13}", size) and _TIME.fullmatch(time)
        )
        if is_cut:
            unread.append(f"line {line} is not a complete row")
        elif int(size) or kind is BARRIER:
            settled = case(int(size) * parts, _DTYPES.get(cells["type"]))
            if cells.get("Validation") == "Fail":
                test.add(settled, "wrong", "its validation failed", checked=True)
            elif not float(time):
                test.add(settled, "skipped", "its time is printed as zero")
            else:
                is_rate = not cells.keys().isdisjoint(_RATES)
                time_us = (
                    max(directions, 1) * max(int(size), 1) / float(time) if is_rate else float(time)
                )
                test.add(settled, "ok", reported_s=time_us / 1e6, checked="Validation" in cells)
    failure = table.failure or (CUT_OFF if is_cut else None)
    test.add_problems(case(0, None), failure, unread[: len(unread) - is_cut])
    return test


FORMAT = LogFormat(re.compile("OSU"), tables_in, read_test)
