"""Reads the tests in a log of nccl-tests or rccl-tests."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from commbench.benchmarks.collectives.case import ALGOS, BACK_TO_BACK, BLOCKING, LOGGED_MODES, MODES
from commbench.benchmarks.collectives.nccl_format import MEAN_OVER_RANKS, NOT_TIMED
from commbench.core.collective import DTYPE_ALIASES
from commbench.core.collectives import COLLECTIVES, NCCL_TESTS_NAMES
from commbench.core.device import GPU
from commbench.core.errors import Failure, InputError, UsageError
from commbench.core.nccl_debug import distinct
from commbench.core.units import link_bit_s
from commbench.importers.logged import (
    NUMBER,
    WHOLE,
    Hints,
    LogFormat,
    LoggedTest,
    Setup,
    logged_case,
    places_of,
    rank_count,
)
from commbench.importers.nccl_table import NcclTable, tables_in
from commbench.importers.torn_lines import with_whole_hosts
from commbench.text.wording import counted

# Above this, the printed digits no longer tell one number of ranks from another.
MAX_GUESSED_RANKS = 512
_FLAGS = {
    "minBytes": "-b",
    "maxBytes": "-e",
    "nThread": "-t",
    "nGpus": "-g",
    "warmup iters": "-w",
    "iters": "-n",
    "agg iters": "-m",
    "validation": "-c",
    "graph": "-G",
}
_SETTING = re.compile(rf"({'|'.join(_FLAGS)}|step)s?:? ({WHOLE})(\(factor\))?")
_NUMBER, _WHOLE = re.compile(NUMBER), re.compile(WHOLE)
_UNITS_S = {"(us)": 1e-6, "(ms)": 1e-3}


class _Figure(NamedTuple):
    """One half of a row."""

    line: int
    size_bytes: int
    dtype: str
    op: str | None
    root: int | None
    in_place: bool | None
    time_s: float
    # How many values were wrong; None where the log has no such count.
    wrong: float | None
    checked: bool
    # Whether the row counts the elements of one rank's part, and not those of the whole.
    is_sharded: bool
    # The range of bus factors that is consistent with the printed bus bandwidth.
    factors: tuple[float, float]
    # Whether algbw is the size over the time, as for every collective that commbench has.
    is_plain: bool

    def allows(self, collective: str, ranks: int) -> bool:
        return self.factors[0] <= COLLECTIVES[collective].bus_factor(ranks) <= self.factors[1]


def read_test(table: NcclTable, hints: Hints) -> LoggedTest:
    if "cputime" in table.columns:
        raise InputError("it gives the time of the calls on the CPU; run it again without -C")
    if table.ran_alone:
        return _lone_test(table, hints)
    try:
        return _read_test(table, hints)
    except InputError:
        # Its list of ranks may have been shortened without a mark.
        if table.is_list_cut or not table.ranks or (hints.ranks or 0) <= max(table.ranks) + 1:
            raise
        return _read_test(replace(table, is_list_cut=True), hints)


def _lone_test(table: NcclTable, hints: Hints) -> LoggedTest:
    """It has no times, so it does not matter if the collective is unknown."""
    collective = hints.collective or "allreduce"
    if "name" in table.header:
        collective = _collective(table, [], 1, hints, [])
    test = LoggedTest(_setup(table, len(table.ranks), []), _command(collective, {}))
    test.pids = tuple(rank.pid for rank in table.ranks.values())
    reason = f"{len(table.ranks)} processes each ran as rank 0 of a job of their own"
    test.add(logged_case(collective, 0, None), "failed", reason, Failure("ranks-alone"))
    return test


def _rank_count(
    table: NcclTable, figures: Sequence[_Figure], hints: Hints, notes: list[str]
) -> int:
    if table.stated_ranks:
        return table.stated_ranks
    least = max(table.ranks, default=-1) + 1
    if table.is_list_cut and (hints.ranks or 0) > least:
        return hints.ranks or 0
    if not table.is_list_cut and (count := rank_count(table.ranks, hints, notes)):
        return count
    if not figures:
        # It ended before listing its ranks. With no results, their number does not matter.
        return max(least, 1)
    cause = (
        f"its list of ranks is cut after {least}" if least else "it does not say how many ranks ran"
    )
    fits = _fitting_ranks(table, figures, least)
    spans = (" to ".join(map(str, dict.fromkeys((own[0], own[-1])))) for own in fits.values())
    named = " or ".join(f"{name} on {span} ranks" for name, span in zip(fits, spans, strict=True))
    ratio = sum(max(figures, key=lambda one: one.size_bytes).factors) / 2
    reason = f"busbw / algbw = {ratio:.3g} fits"
    if len(counts := [count for own in fits.values() for count in own]) == 1:
        notes.append(f"{cause}, but {reason} only {named}")
        return counts[0]
    raise InputError(f"{cause}; give --ranks" + (named and f" ({reason} {named})"))


def _fitting_ranks(
    table: NcclTable, figures: Sequence[_Figure], least: int
) -> dict[str, list[int]]:
    """For each collective. Empty if one of them fits any number."""
    largest, fits = max(figures, key=lambda one: one.size_bytes), {}
    for name in (one for one in NCCL_TESTS_NAMES if _named(table) in (None, one)):
        counts = [n for n in range(max(least, 2), MAX_GUESSED_RANKS) if largest.allows(name, n)]
        if counts and name in _candidates(table, figures, counts[0]):
            if counts[-1] == MAX_GUESSED_RANKS - 1:
                return {}
            fits[name] = counts
    return fits


def _read_test(table: NcclTable, hints: Hints) -> LoggedTest:
    figures, problems = _figures(table)
    notes: list[str] = []
    setup = _setup(table, _rank_count(table, figures, hints, notes), notes)
    groups = Counter(rank.group for rank in table.ranks.values())
    ranks = max(groups.values()) if len(groups) > 1 else len(setup.places)
    collective = _collective(table, figures, ranks, hints, notes)
    numbers = {found[1]: found for found in _SETTING.finditer(table.header.get("settings", ""))}
    test = LoggedTest(setup, _command(collective, numbers), notes=notes)
    test.pids = tuple(rank.pid for rank in table.ranks.values())
    test.debug, test.environment = distinct(with_whole_hosts(table.debug)), table.environment
    origin = _origin(table)
    case = partial(
        logged_case,
        collective,
        link=origin.get("link", "native"),
        mode=origin.get("mode", BLOCKING if "blocking" in table.header else BACK_TO_BACK),
        algo=origin.get("algo", "native"),
        group_size=ranks if len(groups) > 1 else None,
    )
    kind = COLLECTIVES[collective]
    if figures and not any(one.allows(collective, ranks) for one in figures[-2:]):
        raise InputError(f"its bus bandwidths are not those of {collective} on {ranks} ranks")
    for one in figures:
        if not one.allows(collective, ranks):
            problems.append(f"the values in line {one.line} contradict each other")
            continue
        op, root = one.op if kind.reduces else None, one.root if kind.rooted else None
        settled = case(one.size_bytes, one.dtype, op=op, root=root, in_place=one.in_place)
        reason = f"the log counts {one.wrong:,.0f} wrong values" if one.wrong else None
        status: Any = "wrong" if one.wrong else "ok"
        test.add(settled, status, reason, reported_s=one.time_s, checked=one.checked)
    if "too_slow" in table.header and test.results:
        facts = replace(test.results[-1].facts, failed_average_gb_s=float(table.header["too_slow"]))
        test.results[-1] = replace(test.results[-1], facts=facts)
    if "wrong" in table.header and not any(one.wrong for one in figures):
        reason = f"the log counts {table.header['wrong']} values out of bounds, but not where"
        test.add(case(0, None), "wrong", reason)
    test.add_problems(case(0, None), table.failure, problems)
    return test


def _figures(table: NcclTable) -> tuple[list[_Figure], list[str]]:
    figures: list[_Figure] = []
    problems = []
    placements = [name == "in-place" for name in table.header.get("placements", "").split()]
    wanted = table.columns.count("time")
    if len(placements) != wanted:
        placements = [False, True] if wanted == 2 else []
    units = table.header.get("units", "")
    unit_s = next((scale for unit, scale in _UNITS_S.items() if unit in units), None)
    if units and table.rows and unit_s is None:
        raise InputError(f"its times are in an unknown unit: {' '.join(units.split())}")
    # The first release headed its sizes "bytes", and gave milliseconds without saying so.
    unit_s = unit_s or (1e-3 if table.header.get("heading", "").startswith("bytes") else 1e-6)
    for line, words in table.rows:
        if words[0] == "0":
            continue
        halves = list(enumerate(table.cells(words)))
        read = [
            _figure(line, cells, placements[n] if placements else None, unit_s)
            for n, cells in halves
            if cells["time"] != NOT_TIMED
        ]
        figures += filter(None, read)
        is_last = line == table.rows[-1][0] and not table.is_finished
        if (len(halves) < wanted or None in read) and not is_last:
            problems.append(f"line {line} is not a complete row")
    return figures, problems


def _figure(
    line: int, cells: dict[str, str], in_place: bool | None, unit_s: float
) -> _Figure | None:
    size, count, time = cells.get("size", ""), cells.get("count", ""), cells.get("time", "")
    algbw, busbw = cells.get("algbw", ""), cells.get("busbw", "")
    check, root = cells.get("#wrong", cells.get("error", "")), cells.get("root", "-1")
    if not all(map(_WHOLE.fullmatch, (size, count, root.removeprefix("-")))) or "type" not in cells:
        return None
    if not all(map(_NUMBER.fullmatch, (time, busbw))) or not (float(time) and int(size)):
        return None
    if check != "N/A" and not _NUMBER.fullmatch(check) and check not in ("nan", "inf", "-nan"):
        return None
    (short, long), (low, high) = map(_rounded_from, (time, busbw))
    scale = unit_s * 1e9 / int(size)
    dtype = DTYPE_ALIASES.get(cells["type"], cells["type"])
    return _Figure(
        line,
        int(size),
        dtype,
        None if cells.get("redop", "none") == "none" else cells["redop"],
        None if root.startswith("-") else int(root),
        in_place,
        float(time) * unit_s,
        float(check) if "#wrong" in cells and check != "N/A" else None,
        check != "N/A",
        int(size) * 8 > int(count) * _bits_of(dtype),
        (0.998 * low * short * scale, 1.002 * high * long * scale),
        not _NUMBER.fullmatch(algbw) or float(algbw) * long * scale > 0.9 or float(algbw) < 0.1,
    )


@lru_cache(maxsize=64)
def _bits_of(dtype: str) -> int:
    return int(bits[0]) if (bits := re.search("[0-9]{1,2}", dtype)) else 64


def _rounded_from(text: str) -> tuple[float, float]:
    digits, _, exponent = text.partition("e")
    half = 0.5 * 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))
    return float(text) - half, float(text) + half


def _setup(table: NcclTable, count: int, notes: list[str]) -> Setup:
    header, origin = table.header, _origin(table)
    models = " ".join({rank.model for rank in table.ranks.values()})
    is_amd = header.get("tool") == "rccl-tests" or "rccl" in header or "AMD" in models
    library, device = ("rccl", "rocm") if is_amd else ("nccl", GPU)
    device = origin.get("device", device)
    listed = {
        number: (rank.host, f"{rank.model.strip()} ({device}:{rank.device})".strip())
        for number, rank in table.ranks.items()
    }
    versions = {f"{library}-tests": header.get("version"), library: header.get(library)}
    if (code := header.get("library", "")).isdecimal() and len(code) == 5:
        versions[library] = f"{code[0]}.{int(code[1:3])}.{int(code[3:])}"
    return Setup(
        origin.get("backend", library),
        device,
        origin.get("statistic", MEAN_OVER_RANKS),
        places_of(listed, count, notes),
        tuple((name, version) for name, version in versions.items() if version),
    )


def _origin(table: NcclTable) -> dict[str, str]:
    """The settings in the comment line that `show --format nccl-tests` adds."""
    origin = dict(re.findall(r"(\w+)=(\S+)", table.header.get("origin", "")))
    try:
        link_bit_s(origin.get("link", "native"))
    except UsageError:
        raise InputError(f"it names an unknown link: {origin['link']}") from None
    for name, known in (("mode", (*MODES, *LOGGED_MODES)), ("algo", ALGOS)):
        if origin.get(name, known[0]) not in known:
            raise InputError(f"it names an unknown {name}: {origin[name]}")
    return origin


def _named(table: NcclTable) -> str | None:
    if not (program := table.header.get("name")):
        return None
    name = program.rpartition("/")[2].partition("_perf")[0]
    if found := [ours for ours, theirs in NCCL_TESTS_NAMES.items() if theirs == name]:
        return found[0]
    raise InputError(f"commbench has no collective like {program}")


def _collective(
    table: NcclTable, figures: Sequence[_Figure], ranks: int, hints: Hints, notes: list[str]
) -> str:
    found = [name] if (name := _named(table)) else list(_candidates(table, figures, ranks))
    if len(found) == 1:
        if hints.collective not in (None, found[0]):
            notes.append(f"it shows {found[0]}, so --collective is not used")
        return found[0]
    if hints.collective in found:
        return str(hints.collective)
    if not found:
        raise InputError(
            f"its results match no collective that commbench has, on {counted(ranks, 'rank')}"
        )
    if table.failure and not (figures or hints.collective):
        notes.append("it failed before it showed its collective, and is stored as allreduce")
        return "allreduce"
    could_be = f"it could be {', '.join(found[:-1])} or {found[-1]}"
    if hints.collective:
        raise InputError(f"it does not fit --collective {hints.collective}: {could_be}")
    failed = f"; it failed: {table.failure}" if table.failure else ""
    raise InputError(f"it does not name its collective, and {could_be}; give --collective{failed}")


def _candidates(table: NcclTable, figures: Sequence[_Figure], ranks: int) -> Iterator[str]:
    columns, first = table.columns, figures[0] if figures else None
    is_old = "error" in columns
    # Of the in-place results, the newer versions check all but all-to-all's and send/receive's.
    checks = {one.in_place: one.checked for one in figures}
    unchecked = not checks[True] if checks.get(False) and True in checks and not is_old else None
    for name in NCCL_TESTS_NAMES:
        kind = COLLECTIVES[name]
        fits = [unchecked in (None, name in ("alltoall", "sendrecv"))]
        if is_old:
            fits += [("redop" in columns) == (kind.reduces or name == "alltoall")]
            fits += [("root" in columns) == kind.rooted]
        if first:
            # Newer versions of sendrecv print a reduction that they do not perform.
            fits += [bool(first.op) == kind.reduces or (name == "sendrecv" and not is_old)]
            fits += [(first.root is not None) == kind.rooted]
            fits += [first.is_sharded == kind.sharded or ranks == 1]
            largest = max(figures, key=lambda one: one.size_bytes)
            # Old versions printed another algbw for all-gather and reduce-scatter too.
            fits += [largest.allows(name, ranks), largest.is_plain or is_old]
        if all(fits):
            yield name


def _command(collective: str, numbers: dict[str, re.Match[str]]) -> str:
    words = [f"{flag} {numbers[name][2]}" for name, flag in _FLAGS.items() if name in numbers]
    if step := numbers.get("step"):
        words.insert(2, f"{'-f' if step[3] else '-i'} {step[2]}")
    return " ".join([f"{NCCL_TESTS_NAMES[collective]}_perf", *words])


FORMAT = LogFormat(re.compile("busbw|nThread|ccl-tests|Collective.test"), tables_in, read_test)
