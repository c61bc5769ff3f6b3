"""Splits a log of nccl-tests or rccl-tests into its tests, and their tables into named cells."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from commbench.importers.log_text import Lines, comment_of, without_prefix
from commbench.importers.logged import CUT_OFF, NUMBER, WHOLE, failure_in

# A test prints these in this order, so one that is out of order begins the next test.
_OPENINGS = (
    re.compile(r"(?P<tool>[nr]ccl-tests) version (?P<version>\S+)(?:.*library=(?P<library>\S+))?"),
    re.compile(r"Collective test starting: (?P<name>\S+)"),
    re.compile(r"commbench: (?P<origin>.*)"),
    re.compile(r"(?P<settings>nThreads?:? .*)"),
    re.compile(r"Using devices"),
    re.compile(r"(?P<placements>(?:(?:out-of|in)-place\s*){1,2})$"),
    re.compile(r"(?P<heading>(?:size|bytes)\s.*\bbusbw\b.*)"),
)
_RANK = re.compile(
    rf"Rank\s+(?P<rank>{WHOLE})(?:\s+Group\s+(?P<group>{WHOLE}))?(?:\s+Pid\s+(?P<pid>\S+))?\s+on\s+"
    r"(?P<host>\S+)\s+device\s+(?P<device>\S+)\s+\[[^\]]*\]\s*(?P<model>.*)"
)
_LIBRARY = re.compile(r"\b(?P<name>[NR]CCL) version\s*:?\s*(?P<version>[0-9]+\.[0-9]+\.[0-9]+)")
_FOOTER = re.compile(
    rf"Out of bounds values\s*:\s*(?P<count>{WHOLE})\s+(?P<verdict>OK|FAILED)|Avg bus bandwidth"
)
_DEBUG = re.compile(r":[0-9]+:[0-9]+ \[-?[0-9]+\] .*NCCL (?:INFO|WARN)|[NR]CCL version")
_ROW_START = re.compile(rf"\s*{WHOLE}\s+{WHOLE}\s+[a-z]")
_FIGURES = re.compile(rf"\s*{NUMBER}\s+{NUMBER}\s+{NUMBER}(?:\s|$)")
_OLD_NAMES = {"bytes": "size", "N": "count", "op": "redop", "res": "error"}


@dataclass
class Table:
    """One test, as text."""

    line: int
    header: dict[str, str] = field(default_factory=dict)
    ranks: dict[int, re.Match[str]] = field(default_factory=dict)
    # Each row's line number and words.
    rows: list[tuple[int, list[str]]] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    is_finished: bool = False

    @property
    def failure(self) -> str | None:
        own = [text for text in self.errors if "Test " in text]
        if not self.is_finished:
            return next(iter([*own, *self.errors]), CUT_OFF)
        # The launcher's errors may be about other steps. Wrong values are reported separately.
        return None if "wrong" in self.header else next(iter(own), None)

    @property
    def columns(self) -> list[str]:
        return [_OLD_NAMES.get(name, name) for name in self.header.get("heading", "").split()]

    def cells(self, words: Sequence[str]) -> list[dict[str, str]]:
        """A row's cells by name: one dictionary each for out-of-place and in-place, if present."""
        shared: dict[str, str] = {}
        halves: list[dict[str, str]] = []
        left = list(words)
        for name in self.columns:
            # Where a collective has no reduction, old versions leave that cell blank.
            if not left or (name == "redop" and not left[0][0].isalpha()):
                continue
            if name == "time":
                halves.append(dict(shared))
            (halves[-1] if halves else shared)[name] = left.pop(0)
        return halves


def tables_in(lines: Lines) -> Iterator[Table]:
    table, stage, prefix = None, len(_OPENINGS), ""
    for number, line in lines:
        if comment := comment_of(line):
            for turn, opening in enumerate(_OPENINGS):
                if found := opening.match(comment[1]):
                    if table is None or turn <= stage:
                        yield from filter(None, [table])
                        table = Table(number)
                    stage, prefix = turn, comment[0]
                    table.header |= {key: text for key, text in found.groupdict().items() if text}
        if table is None:
            continue
        # The first release printed its last lines with no #.
        if comment or _FOOTER.match(line.strip()):
            _take_comment(table, comment[1] if comment else line.strip())
        elif "heading" in table.header and not table.is_finished:
            _take_row(table, number, line, prefix)
        if "CCL" in line or "rccl-tests" in line:
            if found := _LIBRARY.search(line):
                table.header[found["name"].lower()] = found["version"]
            if "rccl-tests" in line:
                table.header["tool"] = "rccl-tests"
        table.errors += filter(None, [failure_in(line)])
    yield from filter(None, [table])


def _take_comment(table: Table, comment: str) -> None:
    if found := _RANK.match(comment):
        table.ranks[int(found["rank"])] = found
    elif found := _FOOTER.match(comment):
        table.is_finished = True
        if found["verdict"] == "FAILED":
            table.header["wrong"] = found["count"]
    elif comment.startswith("(B)"):
        table.header["units"] = comment


def _take_row(table: Table, number: int, line: str, prefix: str) -> None:
    """A row is printed in three pieces, and NCCL's debug lines can appear between them."""
    if debug := _DEBUG.search(line):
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


def _without_host(line: str, table: Table) -> str:
    """Removes the host name that starts a debug line, which may directly follow a cell."""
    hosts = {rank["host"] for rank in table.ranks.values()}
    last = line.rsplit(maxsplit=1)[-1] if line.strip() else ""
    starts = [last.rfind(host) for host in hosts if host in last]
    if not starts and (letter := re.search("[A-Za-z]", last)):
        starts = [letter.start()]
    return line[: len(line) - len(last) + min(starts, default=0)]
