"""Finds when a log's tests ran, from the dates that a script, a launcher or the tool printed."""

import re
from bisect import bisect_right
from datetime import UTC, datetime
from functools import cache

from dateutil import parser

from commbench.importers.log_text import numbered_lines

_CLOCK = re.compile(":[0-9]{2}:[0-9]{2}")
_TIME = r"[0-9]{1,2}:[0-9]{2}:[0-9]{2}(?:\.[0-9]{1,9})?(?: [AP]M)?"
_OFFSET, _YEAR = "[+-][0-9]{2}(?::?[0-9]{2})?(?![0-9])", "20[0-9]{2}"
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"
# CST and IST each name several zones.
_ZONE_HOURS = {
    **{"PST": -8, "PDT": -7, "MST": -7, "MDT": -6, "CDT": -5, "EST": -5, "EDT": -4},
    **{"BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "MSK": 3},
    **{"HKT": 8, "SGT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11},
}
_ZONE = f"(?: (?:{'|'.join(_ZONE_HOURS)})| ?{_OFFSET})?"
# ISO 8601 and its variants, and the layouts of the date command.
_DATE = re.compile(
    rf"{_YEAR}[-/][0-9]{{2}}[-/][0-9]{{2}}[T ]{_TIME}{_ZONE}"
    rf"|{_MONTH} +[0-9]{{1,2}} {_TIME}(?: [A-Z]{{2,5}}| {_OFFSET})? {_YEAR}"
    rf"|(?:[0-9]{{1,2}} {_MONTH}|{_MONTH} +[0-9]{{1,2}},?) {_YEAR},? {_TIME}{_ZONE}"
)
# Such lines date a program, a kernel, an account or a job's place in the queue.
_OF_SOMETHING_ELSE = re.compile(
    r"(?i)(?<![a-z])(?:buil[dt]|compil|version|release|log ?in\b|modif|expir|submit"
    r"|eligible|boot|since|maintenance|deadline|endtime|SMP\b|GCC\b)"
)


class LogTimes:
    def __init__(self, text: str) -> None:
        lines = numbered_lines(text) if _CLOCK.search(text) else ()
        self._dates = [
            (number, found[0])
            for number, line in lines
            if _CLOCK.search(line)
            # JSON can be a single line.
            for part in line.split(',"')
            if (found := _DATE.search(part)) and not _OF_SOMETHING_ELSE.search(part)
        ]

    def at(self, line: int) -> datetime | None:
        """The last date up to that line, or else the first after it."""
        if not self._dates:
            return None
        index = bisect_right(self._dates, line, key=lambda one: one[0])
        return _parsed(self._dates[max(index - 1, 0)][1])


@cache
def _parsed(text: str) -> datetime | None:
    """A time without an offset or a known zone is read as UTC."""
    try:
        found: datetime = parser.parse(
            text, tzinfos=lambda name, offset_s: offset_s or 3600 * _ZONE_HOURS.get(name, 0)
        )
        return found.astimezone(UTC) if found.tzinfo else found.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return None
