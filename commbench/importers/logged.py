"""One test as it was read from a log, and what each format of log defines."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import lru_cache
from typing import Any, Self

from commbench.core.case import Case, Facts
from commbench.core.collectives import NCCL_TESTS_NAMES
from commbench.core.errors import Failure, InputError, UsageError, check_range, choose
from commbench.core.grouping import group_by
from commbench.core.nccl_debug import DebugLine, distinct
from commbench.core.registry import benchmark_aliases, benchmarks
from commbench.core.results import CaseResult, RankInfo, Status
from commbench.core.world import MAX_RANKS
from commbench.text.wording import encodable, few

CUT_OFF = "the log is truncated"
# Bounded, so that no number is too large to store or to compute with.
WHOLE = r"[0-9]{1,16}"
NUMBER = r"[0-9]{1,16}(?:\.[0-9]{0,16})?(?:e[+-]?[0-9]{1,2})?"
_FAILURE = re.compile(
    r"(?:\S{1,80}(?: pid [0-9]+)?: )?Test (?:\w+ )?(?:failure|timeout).*|Segmentation fault.*"
    r"|BAD TERMINATION.*|MPI_ABORT was invoked.*|Fatal error in .*"
    r"|(?:srun|slurmstepd\S*): error: .*|(?:mpirun|mpiexec|prterun) (?:noticed|detected) that .*"
)
_FAILURE_WORDS = re.compile("Test |fault|TERMIN|ABORT|error|that")


def failure_in(line: str) -> str | None:
    found = _FAILURE_WORDS.search(line) and _FAILURE.search(line)
    return found[0].strip() if found else None


@dataclass(frozen=True)
class Hints:
    """From the command line, for logs that do not state them."""

    collective: str | None = None
    ranks: int | None = None
    hosts: tuple[str, ...] = ()
    # For traces.
    comm_kernels: re.Pattern[str] | None = None

    @classmethod
    def parse(cls, collective: str | None, ranks: int | None, hosts: str | None = None) -> Self:
        if collective is not None:
            collective = choose("--collective", collective, NCCL_TESTS_NAMES, benchmark_aliases())
        pair = tuple(name.strip() for name in encodable(hosts).split(",")) if hosts else ()
        if pair and (len(pair) != 2 or not all(pair)):
            raise UsageError(f"--hosts takes two names, as in node1,node2; not {hosts!r}.")
        return cls(collective, check_range("--ranks", ranks, 1, MAX_RANKS), pair)


@dataclass(frozen=True)
class Setup:
    """What the tests of one run share."""

    backend: str
    device: str
    statistic: str
    # Each rank's host and device; empty where the log names none.
    places: tuple[tuple[str, str], ...]
    versions: tuple[tuple[str, str], ...]


@dataclass
class LoggedTest:
    setup: Setup
    # The tool's command, as far as the log gives it.
    command: str
    results: list[CaseResult] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Distinguishes two runs of a test even if they printed no results.
    pids: tuple[str | None, ...] = ()
    debug: Sequence[DebugLine] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    started_at: datetime | None = None

    def add_problems(self, whole: Case, failure: str | None, unread: Sequence[str]) -> None:
        """An unreadable line is recorded as skipped, because it is not a fault of the cluster."""
        if reason := few(unread, 4, "; "):
            self.add(whole, "skipped", reason)
            self.notes.append(f"skipped: {reason}")
        if failure:
            self.add(whole, "failed", failure)

    def add(
        self,
        case: Case,
        status: Status,
        reason: str | None = None,
        failure: Failure | None = None,
        **facts: Any,
    ) -> None:
        if status == "wrong":
            failure = Failure("wrong-result")
        if status == "failed" and not failure:
            hosts = [host for host, _ in self.setup.places]
            failure = Failure.from_text("other", str(reason), hosts)
        number = len(self.results)
        self.results.append(
            CaseResult(case, number, status, reason, facts=Facts(**facts), failure=failure)
        )


@dataclass(frozen=True)
class LogFormat:
    """Reads one tool's logs."""

    # A quick search that every log of the tool matches.
    marker: re.Pattern[str]
    # Splits a log into tables, each of which has the number of its first `line`.
    tables_in: Callable[[str], Iterable[Any]]
    read_test: Callable[[Any, Hints], LoggedTest]


# The logs of a cluster repeat a few cases.
@lru_cache(maxsize=4096)
def logged_case(collective: str, size_bytes: int, dtype: str | None, **settings: Any) -> Case:
    shape: dict[str, Any] = {"size_bytes": size_bytes, "requested_bytes": size_bytes or None}
    return benchmarks()[collective].case(benchmark=collective, dtype=dtype, **shape, **settings)


def places_of(
    listed: dict[int, tuple[str, str]], count: int | None, notes: list[str]
) -> tuple[tuple[str, str], ...]:
    """`listed` has the ranks that the log names. A list with gaps does not show the hosts."""
    if count is None:
        raise InputError("it does not say how many ranks ran; give --ranks")
    if count > MAX_RANKS:
        raise InputError(f"it names more than the limit of {MAX_RANKS:,} ranks")
    if len(listed) == count:
        return tuple(listed[rank] for rank in range(count))
    if listed:
        notes.append(f"it lists {len(listed)} of {count} ranks, so their hosts are unknown")
    models = {device.rpartition(" (")[0] for _, device in listed.values()}
    return (("", models.pop() if len(models) == 1 else ""),) * count


def rank_count(listed: Collection[int], hints: Hints, notes: list[str]) -> int | None:
    count = max(listed) + 1 if listed else hints.ranks
    if hints.ranks not in (None, count):
        notes.append(f"it lists {count} ranks, so --ranks is not used")
    return count


def with_debug_lines(infos: Sequence[RankInfo], lines: Iterable[DebugLine]) -> tuple[RankInfo, ...]:
    ranks = list(infos)
    by_host = group_by(lines, lambda line: line.host)
    # NCCL logs a host's name without its domain.
    firsts = {one.host.partition(".")[0]: one for one in reversed(ranks if by_host else ())}
    for name, of_host in by_host.items():
        # A line can directly follow a cell of the table, whose digits then start its host's name.
        first = firsts.get(name.partition(".")[0]) or firsts.get(name.lstrip("0123456789."))
        own = (replace(line, host=first.host) if first else line for line in of_host)
        rank = ranks[first.rank if first else 0]
        ranks[rank.rank] = replace(rank, nccl_lines=distinct([*(rank.nccl_lines or ()), *own]))
    return tuple(ranks)
