"""Finds the warnings in a result that came first, and so explain the rest."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from commbench.core.caching import derived
from commbench.core.nccl_debug import DebugLine
from commbench.core.results import Result, Run
from commbench.diagnosis.nccl_errors import KNOWN_ERRORS, KnownError
from commbench.jobs.hangs.cause import is_consequence
from commbench.jobs.hangs.record import Snapshot


@dataclass(frozen=True)
class Warned:
    line: DebugLine
    known: KnownError | None

    @property
    def level(self) -> str:
        return self.known.level if self.known else "unknown"


def _warned(line: DebugLine) -> Warned:
    text = f"{line.source or ''} {line.text}"
    return Warned(line, next((one for one in KNOWN_ERRORS if one.matches(text)), None))


@derived
def warnings_of(result: Result) -> Sequence[Warned]:
    """In order. The error that ended a test or a rank counts if the table knows it."""
    found = [_warned(line) for line in result.debug_lines if line.is_warning]
    is_timed = all(one.line.time for one in found)
    found.sort(key=lambda one: (is_timed and one.line.time, one.line.number))
    return [*found, *(one for one in map(_warned, _final_errors(result)) if one.level == "error")]


def _final_errors(result: Result) -> list[DebugLine]:
    if isinstance(result, Snapshot):
        failed = (one for one in result.states if one.error)
        return [
            DebugLine(result.host_of.get(one.rank, ""), str(one.error), number=0, rank=one.rank)
            for one in failed
        ]
    if not (isinstance(result, Run) and result.outcome == "failed" and result.outcome_reason):
        return []
    # nccl-tests puts the host's name first.
    named = re.match(r"([\w.-]+)(?: pid [0-9]+)?: (Test .*)", result.outcome_reason)
    hosts = result.outcome_failure.hosts if result.outcome_failure else ()
    host, text = named.groups() if named else (next(iter(hosts), ""), result.outcome_reason)
    return [DebugLine(host, text, number=0)]


def _failed_by_itself(snapshot: Snapshot) -> bool:
    """Such a rank's peers then get errors from NCCL."""
    if snapshot.ended_by and re.search("Out Of Memory|Node failure", snapshot.ended_by.text):
        return True
    errors = (one.error or "" for one in snapshot.states if one.status in ("crashed", "died"))
    own = (text for text in errors if not (is_consequence(text) or "NCCL" in text))
    return any(_warned(DebugLine("", text)).level != "error" for text in own)


@derived
def first_errors(result: Result) -> Sequence[Warned]:
    """All that are like the first. Empty unless the table knows why the job or test failed."""
    warnings = warnings_of(result)
    errors = [one for one in warnings if one.level == "error"]
    has_passed = isinstance(result, Run) and result.outcome == "complete"
    if not errors or has_passed or (isinstance(result, Snapshot) and _failed_by_itself(result)):
        return []
    first = errors[0]
    if "Got completion" in first.line.text:
        first = next(one for one in warnings if one.level == "link" or one is first)
    return [one for one in warnings if one.known is first.known]
