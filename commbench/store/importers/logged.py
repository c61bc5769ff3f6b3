"""One test as a log tells it, before what it leaves out is filled in."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Any

from commbench.spec.plan import Case
from commbench.spec.results import CaseResult, Facts, Status
from commbench.spec.units import NATIVE
from commbench.store.importers.log_text import LogError

MAX_RANKS = 2**17
# Bounded, so that no number is too large to store or to compute with.
WHOLE = r"[0-9]{1,16}"
NUMBER = r"[0-9]{1,16}(?:\.[0-9]{0,16})?(?:e[+-]?[0-9]{1,2})?"
FAILURE = re.compile(
    r"(?:\S+: )?Test (?:\w+ )?(?:failure|timeout).*|Segmentation fault.*|BAD TERMINATION.*"
    r"|MPI_ABORT was invoked.*|Fatal error in .*|(?:srun|slurmstepd\S*): error: .*"
    r"|mpi(?:run|exec) (?:noticed|detected) that .*"
)


@dataclass(frozen=True)
class Hints:
    """From the command line, for logs that do not say."""

    collective: str | None = None
    ranks: int | None = None


@dataclass(frozen=True)
class Setting:
    """What the tests of one run share."""

    backend: str
    device: str
    statistic: str
    # Each rank's host and device; empty where the log names none.
    places: tuple[tuple[str, str], ...]
    versions: tuple[tuple[str, str], ...]


@dataclass
class LoggedTest:
    setting: Setting
    # The tool's command, as far as the log gives it.
    command: str
    results: list[CaseResult] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, case: Case, status: Status, reason: str | None = None, **facts: Any) -> None:
        self.results.append(CaseResult(case, 0, status, reason, facts=Facts(**facts)))


def logged_case(collective: str, size_bytes: int, dtype: str | None, **settings: Any) -> Case:
    link = settings.pop("link", NATIVE)
    return Case(collective, link, size_bytes, dtype, requested_bytes=size_bytes or None, **settings)


def places_of(
    listed: dict[int, tuple[str, str]], hints: Hints, notes: list[str]
) -> tuple[tuple[str, str], ...]:
    """`listed` has the ranks that the log names, if it names any."""
    count = max(listed) + 1 if listed else hints.ranks
    if count is None:
        raise LogError("it does not say how many ranks ran; give --ranks")
    if count > MAX_RANKS:
        raise LogError(f"it names more than the limit of {MAX_RANKS:,} ranks")
    if hints.ranks not in (None, count):
        notes.append(f"it lists {count} ranks, so --ranks is not used")
    return tuple(listed.get(rank, ("", "")) for rank in range(count))
