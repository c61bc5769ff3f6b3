"""Splits a log of nccl-tests or rccl-tests into its tests, and their tables into named cells."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

from commbench.core.nccl_debug import PrintedLine, printed_lines
from commbench.importers.log_text import Lines, comment_of, streams_of, without_prefix
from commbench.importers.logged import CUT_OFF, NUMBER, WHOLE, failure_in

# A test prints these in this order, so one that is out of order begins the next test.
_OPENINGS = (
    re.compile(r"(?P<tool>[nr]ccl-tests) version (?P<version>\S+)(?:.*library=(?P<library>\S+))?"),
    re.compile(r"Collective test starting: (?P<name>\S+)"),
    re.compile(r"commbench: (?P<origin>.*)"),
    re.compile(r"(?P<settings>nThreads?:? .*)"),
    re.compile(r"(?P<blocking>Blocking Enabled)"),
    re.compile(r"Using devices"),
    re.compile(r"(?P<placements>(?:(?:out-of|in)-place\s*){1,2})$"),
    re.compile(r"(?P<heading>(?:size|bytes)\s.*\bbusbw\b.*)"),
)
# The ranks are listed before this one.
_PLACEMENTS = len(_OPENINGS) - 2
_BARE = re.compile(
    r"\s*+(?:[nr]ccl-tests version|Collective test |nThread|Blocking Enabled|Using devices"
    r"|Rank\s+[0-9]|(?:out-of|in)-place|(?:size|bytes)\s+(?:count|N)\s|\(B\)|Out of bounds|Avg bus)"
)
_OMISSION = re.compile(r"(?i)[\s#<(\[*-]*+(?:\.\s?\.\s?\.|…|snip|omitted|truncated)")
_RANK = re.compile(
    rf"Rank\s+(?P<rank>{WHOLE})(?:\s+Group\s+(?P<group>{WHOLE}))?(?:\s+Pid\s+(?P<pid>\S+))?\s+on\s+"
    r"(?P<host>\S+)\s+device\s+(?P<device>\S+)\s+\[[^\]]*\]\s*(?P<model>.*)"
)
_LIBRARY = re.compile(r"\b(?P<name>[NR]CCL) version\s*:?\s*(?P<version>[0-9]+\.[0-9]+\.[0-9]+)")
_FOOTER = re.compile(
    rf"Out of bounds values\s*:\s*(?P<count>{WHOLE})\s+(?P<verdict>OK|FAILED)"
    rf"|Avg bus bandwidth(?:\s*:\s*(?P<too_slow>{NUMBER})\s+FAILED)?"
)
_DEBUG = re.compile(r":[0-9]+:[0-9]+ \[-?[0-9]+\] .*NCCL (?:INFO|WARN)|[NR]CCL version")
_ROW_START = re.compile(rf"\s*{WHOLE}\s+{WHOLE}\s+[a-z]")
_FIGURES = re.compile(rf"\s*{NUMBER}\s+{NUMBER}\s+{NUMBER}(?:\s|$)")
_OLD_NAMES = {"bytes": "size", "N": "count", "op": "redop", "res": "error"}


class ListedRank(NamedTuple):
    group: str | None
    pid: str | None
    host: str
    device: str
    model: str


@dataclass
class NcclTable:
    """One test, as text."""

    line: int
    header: dict[str, str] = field(default_factory=dict)
    ranks: dict[int, ListedRank] = field(default_factory=dict)
    # Whether someone left out the end of that list.
    is_list_cut: bool = False
    stated_ranks: int | None = None
    # Each row's line number and words.
    rows: list[tuple[int, list[str]]] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    is_finished: bool = False
    debug: list[PrintedLine] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    # Whether `ranks` has processes that each ran a test of their own, at the same time.
    ran_alone: bool = False

    @property
    def failure(self) -> str | None:
        own = [text for text in self.errors if "Test " in text]
        if not self.is_finished and (self.errors or not self._has_last_row):
            return next(iter([*own, *self.errors]), CUT_OFF)
        # The launcher's errors may be about other steps. Wrong values are reported separately.
        return None if "wrong" in self.header else next(iter(own), None)

    @property
    def _has_last_row(self) -> bool:
        """People often paste a table without its footer."""
        sweep = re.search(
            rf"maxBytes ({WHOLE}) step: ({WHOLE})\((factor)?", self.header.get("settings", "")
        )
        if not (self.rows and len(words := self.rows[-1][1]) >= len(self.columns)):
            return False
        if not sweep:
            # Without its start either, it is an excerpt.
            return "settings" not in self.header and not self.ranks
        size, step = int(words[0]) if words[0].isdecimal() else 0, int(sweep[2])
        return (size * step if sweep[3] else size + step) > int(sweep[1])

    @property
    def columns(self) -> list[str]:
        return _column_names(self.header.get("heading", ""))

    def cells(self, words: Sequence[str]) -> list[dict[str, str]]:
        """A row's cells by name: one dictionary each for out-of-place and in-place, if present."""
        shared: dict[str, str] = {}
        halves: list[dict[str, str]] = []
        left, is_checked = list(words), "#wrong" in self.columns or "error" in self.columns
        for name in self.columns:
            # Where a collective has no reduction, old versions leave that cell blank.
            if not left or (name == "redop" and not left[0][0].isalpha()):
                continue
            if name == "time":
                halves.append(shared | ({} if is_checked else {"#wrong": "N/A"}))
            (halves[-1] if halves else shared)[name] = left.pop(0)
        return halves


@lru_cache(maxsize=16)
def _column_names(heading: str) -> list[str]:
    return [_OLD_NAMES.get(name, name) for name in heading.split()]


def tables_in(text: str) -> Iterator[NcclTable]:
    for lines in streams_of(text):
        tables = list(_tables_in(lines))
        yield from [alone] if (alone := _lone_processes(lines, tables)) else tables


def _tables_in(lines: Lines) -> Iterator[NcclTable]:
    table, stage, prefix = None, len(_OPENINGS), ""
    # What was printed ahead of the next test's first line.
    coming = NcclTable(0)
    for number, line in lines:
        if comment := comment_of(line, _BARE):
            turn, fields = _opening(comment[1])
            if turn is not None:
                is_rank = fields is None
                if table is None or (stage >= _PLACEMENTS if is_rank else turn <= stage):
                    yield from filter(None, [table])
                    table, coming = replace(coming, line=number), NcclTable(0)
                stage, prefix = turn, comment[0]
                table.header |= fields or {}
        current = table if table and not table.is_finished else coming
        if "CCL" in line or "rccl-tests" in line:
            _take_library_line(current, number, line)
        if table is None:
            continue
        if stage < _PLACEMENTS and table.ranks and _OMISSION.match(line):
            table.is_list_cut = True
        elif comment:
            _take_comment(table, comment[1])
        elif "heading" in table.header and not table.is_finished:
            _take_row(table, number, line, prefix)
        if failure := failure_in(line):
            table.errors.append(failure)
    if table:
        # A paste can have the debug lines after the table.
        table.debug += coming.debug
        yield table


@lru_cache(maxsize=256)
def _opening(comment: str) -> tuple[int | None, dict[str, str] | None]:
    """Its place among a test's first lines, and what it states. A rank's line has None."""
    for turn, opening in enumerate(_OPENINGS):
        if found := opening.match(comment):
            return turn, {key: text for key, text in found.groupdict().items() if text}
    return (_PLACEMENTS - 1 if _RANK.match(comment) else None), None


def _take_library_line(table: NcclTable, number: int, line: str) -> None:
    if found := _LIBRARY.search(line):
        table.header[found["name"].lower()] = found["version"]
    if "rccl-tests: Version" in line:
        table.header["tool"] = "rccl-tests"
    table.debug += printed_lines(line, number)


def _listed(found: re.Match[str]) -> ListedRank:
    return ListedRank(*map(found.group, ListedRank._fields))


def _take_comment(table: NcclTable, comment: str) -> None:
    if found := _RANK.match(comment):
        table.ranks[int(found["rank"])], table.is_list_cut = _listed(found), False
    elif found := _FOOTER.match(comment):
        table.is_finished = True
        if found["verdict"] == "FAILED":
            table.header["wrong"] = found["count"]
        if found["too_slow"]:
            table.header["too_slow"] = found["too_slow"]
    elif comment.startswith("(B)"):
        table.header["units"] = comment


def _lone_processes(lines: Lines, tables: Sequence[NcclTable]) -> NcclTable | None:
    """Processes that did not find each other are each rank 0, and their lines are interleaved."""
    # Each of a test's first lines that comes twice in a row leaves a table with no rows.
    if all(one.rows or one.errors for one in tables):
        return None
    ranks = [found for _, line in lines if "Rank" in line and (found := _RANK.search(line))]
    firsts = {(one["host"], one["pid"]): _listed(one) for one in ranks if not int(one["rank"])}
    footers = sum("Avg bus bandwidth" in line for _, line in lines)
    # A test that hangs leaves such a table too, but no footer.
    is_mixed = footers > sum(one.is_finished for one in tables) or len(firsts) > sum(
        0 in one.ranks for one in tables
    )
    if not (is_mixed and 1 < len(firsts) == len({(one["host"], one["pid"]) for one in ranks})):
        return None
    header = {key: text for one in tables for key, text in one.header.items()}
    return NcclTable(tables[0].line, header, dict(enumerate(firsts.values())), ran_alone=True)


def _take_row(table: NcclTable, number: int, line: str, prefix: str) -> None:
    """A row is printed in three pieces, and NCCL's debug lines can appear between them."""
    if debug := "CCL" in line and _DEBUG.search(line):
        line = line[: debug.start()]
        if debug[0].startswith(":"):
            line = _without_host(line, table)
    # Other libraries' lines, and time stamps, start with a bracket.
    bare, line = (text.partition("[")[0] for text in (without_prefix(line, prefix), line))
    if start := next((text for text in (bare, line) if _ROW_START.match(text)), None):
        table.rows.append((number, start.split()))
    elif _FIGURES.match(bare):
        if table.rows and len(table.rows[-1][1]) < len(table.columns) - 3:
            table.rows[-1][1].extend(bare.split())
        else:
            # The end of a row whose start is missing. It fails to parse, and so is reported.
            table.rows.append((number, bare.split()))


def _without_host(line: str, table: NcclTable) -> str:
    """Removes the host name that starts a debug line, which may directly follow a cell."""
    hosts = {rank.host for rank in table.ranks.values()}
    last = line.rsplit(maxsplit=1)[-1] if line.strip() else ""
    starts = [last.rfind(host) for host in hosts if host in last]
    if not starts and (letter := re.search("[A-Za-z]", last)):
        starts = [letter.start()]
    return line[: len(line) - len(last) + min(starts, default=0)]
