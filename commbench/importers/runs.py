"""Converts a log's tests into runs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import partial
from importlib import import_module

from commbench.core.case import Case
from commbench.core.grouping import group_by
from commbench.core.nccl_debug import distinct
from commbench.core.plan import Sampling, World
from commbench.core.results import IMPORTED, CaseResult, RankInfo, Run, redacted_run
from commbench.importers import MODULES
from commbench.importers.log_text import LogError, NoLogError
from commbench.importers.log_times import LogTimes
from commbench.importers.logged import Hints, LoggedTest, Setup
from commbench.importers.run_ids import run_id

# A file has a row for each rank of each case.
MAX_ROWS, MAX_LOG_RANKS = 5_000_000, 250_000
Part = tuple[LoggedTest, CaseResult]


@dataclass
class Reading:
    runs: list[Run] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The reason for each test that could not be imported.
    problems: list[str] = field(default_factory=list)


def read_log(text: str, name: str, written_at: datetime, hints: Hints) -> Reading:
    readers = list(_readers(text, hints))
    if not readers:
        raise NoLogError
    reading, tests, ranks, times = Reading(), [], 0, LogTimes(text)
    for line, read in readers:
        where = f"the test at line {line}: " if len(readers) > 1 else ""
        try:
            tests.append(replace(read(), started_at=times.at(line)))
            reading.notes += tests[-1].notes
            if not tests[-1].results:
                reading.notes.append(f"{where}it has no row of a size above 0")
        except LogError as error:
            reading.problems.append(f"{where}{error}")
            continue
        if (ranks := ranks + len(tests[-1].setup.places)) > MAX_LOG_RANKS:
            raise LogError(f"its tests have more than the limit of {MAX_LOG_RANKS:,} ranks in all")
    unnamed = [test.command for test in tests if not test.setup.places[0][0]]
    if hints.ranks and len(set(unnamed)) < len(unnamed):
        reading.notes.append(
            f"it repeats a test, and each repeat is taken to have {hints.ranks} ranks; if they "
            "differed, import them separately"
        )
    if sum(len(test.results) * len(test.setup.places) for test in tests) > MAX_ROWS:
        raise LogError(f"its ranks times its results exceed the limit of {MAX_ROWS:,}; split it")
    for (setup, repeat), parts in _by_run(tests).items():
        reading.runs.append(_run(setup, repeat, parts, name, written_at))
    return reading


def _readers(text: str, hints: Hints) -> Iterator[tuple[int, Callable[[], LoggedTest]]]:
    importers = (import_module(f"commbench.importers.{name}").IMPORTER for name in MODULES)
    for importer in (one for one in importers if one.marker.search(text)):
        for table in importer.tables_in(text):
            yield table.line, partial(importer.read_test, table, hints)


def _by_run(tests: Sequence[LoggedTest]) -> dict[tuple[Setup, int], list[Part]]:
    """A run has one set of ranks and each case once, so a repeated case goes into another run."""
    runs: dict[tuple[Setup, int], list[Part]] = defaultdict(list)
    seen: dict[Setup, Counter[Case | str]] = defaultdict(Counter)
    for test in tests:
        counts, parts = seen[test.setup], defaultdict(list)
        # A failure must go into the same run as the rows of its test.
        first = max([counts[test.command], *(counts[one.case] for one in test.results)])
        counts[test.command] = first + 1
        for result in test.results:
            # The entries that have no size differ in their status.
            repeat = max(counts[result.case], first) if result.case.size_bytes else first
            counts[result.case] = repeat + 1
            parts[repeat].append((test, result))
        for repeat, part in parts.items():
            runs[test.setup, repeat] += part
    return runs


def _run(setup: Setup, repeat: int, parts: Sequence[Part], name: str, written_at: datetime) -> Run:
    results = tuple(result for _, result in parts)
    failed = next((result for result in results if result.status == "failed"), None)
    tests = {id(test): test for test, _ in parts}.values()
    started_at = parts[0][0].started_at
    run = Run(
        run_id=run_id(setup, repeat, tests, results),
        # Keeps a log's repeats in their order.
        started_at=(started_at or written_at) + timedelta(microseconds=repeat),
        label=None,
        command="; ".join(dict.fromkeys(test.command for test in tests)),
        world=World(setup.backend, setup.device, len(setup.places), False, 1),
        sampling=Sampling(None, None, 0.0),
        planned_cases=len(results),
        ranks=_ranks(setup, list(tests)),
        results=results,
        outcome="failed" if failed else "complete",
        outcome_reason=failed.reason if failed else None,
        outcome_failure=failed.failure if failed else None,
        source=IMPORTED,
        statistic=setup.statistic,
        log=name,
        undated=not started_at,
    )
    # A failure's message is the log's own text. The id must not depend on whose home it names.
    return redacted_run(run) if any(one.reason for one in results) else run


def _ranks(setup: Setup, tests: Sequence[LoggedTest]) -> tuple[RankInfo, ...]:
    ranks = [
        RankInfo(rank, host, device, None, None, None, {}, {})
        for rank, (host, device) in enumerate(setup.places)
    ]
    # Rank 0 prints these.
    environment = {name: value for test in tests for name, value in test.environment.items()}
    ranks[0] = replace(ranks[0], versions=dict(setup.versions), environment=environment)
    by_host = group_by((line for test in tests for line in test.debug), lambda line: line.host)
    # NCCL logs a host's name without its domain.
    firsts = {one.host.partition(".")[0]: one for one in reversed(ranks if by_host else ())}
    for name, lines in by_host.items():
        # A line can directly follow a cell of the table, whose digits then start its host's name.
        first = firsts.get(name.partition(".")[0]) or firsts.get(name.lstrip("0123456789."))
        own = (replace(line, host=first.host) if first else line for line in lines)
        rank = ranks[first.rank if first else 0]
        ranks[rank.rank] = replace(rank, nccl_lines=distinct([*(rank.nccl_lines or ()), *own]))
    return tuple(ranks)
