"""The id of an imported run, by which a log that was imported before is recognized.

Stored files carry these ids in their names, so the text that is hashed must never change. It is
therefore spelled out here, and depends on no class name or message elsewhere.
"""

import hashlib
from collections.abc import Iterable, Sequence

from commbench.core.results import CaseResult
from commbench.importers.logged import CUT_OFF, LoggedTest, Setup

_HASHED_REASONS = {CUT_OFF: "the log stops short"}


def run_id(
    setup: Setup, repeat: int, tests: Iterable[LoggedTest], results: Sequence[CaseResult]
) -> str:
    """The first hash covers what the log says, and the second what import's flags can change."""
    printed = [(one.facts.reported_s, one.status) for one in results], [one.pids for one in tests]
    named = [place for place in setup.places if place[0]], setup.versions, repeat
    reasons = [str(one.reason) for one in results if one.status == "failed"]
    content = ascii((printed, named, [_HASHED_REASONS.get(text, text) for text in reasons]))
    cases = [(one.case.benchmark, one.case.size_bytes, one.case.dtype) for one in results]
    reading = (
        f"({cases!a}, Setting(backend={setup.backend!a}, device={setup.device!a}, "
        f"statistic={setup.statistic!a}, places={setup.places!a}, versions={setup.versions!a}))"
    )
    first, second = (hashlib.sha256(text.encode()).hexdigest() for text in (content, reading))
    return f"log-{first[:12]}-{second[:4]}"
