"""The importers of logs and dumps. A benchmark's tests become runs, and other logs are a job's."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from commbench.core.case import Case
from commbench.core.errors import InputError, UnknownInputError
from commbench.core.plan import Sampling
from commbench.core.results import IMPORTED, CaseResult, RankInfo, Run, redacted_run
from commbench.core.units import MIB
from commbench.core.world import World
from commbench.importers import nccl_json, nccl_tests, osu
from commbench.importers.dumps import looks_like_dump, read_dump_file
from commbench.importers.importer import Content, FreshResult, Importer, Reading
from commbench.importers.job_logs import read_job_log
from commbench.importers.log_text import CUT_SHORT, check_lines
from commbench.importers.log_times import LogTimes
from commbench.importers.logged import Hints, LoggedTest, Setup, with_debug_lines
from commbench.importers.run_ids import run_id
from commbench.importers.snapshots import joined_files
from commbench.text.wording import encodable

_FORMATS = (nccl_tests.FORMAT, nccl_json.FORMAT, osu.FORMAT)
# A file has a row for each rank of each case.
MAX_ROWS, MAX_LOG_RANKS = 5_000_000, 250_000
Part = tuple[LoggedTest, CaseResult]


def _read(content: Content, hints: Hints) -> Reading[Any]:
    check_lines(content.data)
    text, written_at = content.take_text(), content.written_at
    # A browser may unpack a download and keep its name, but then it is text.
    if content.is_misnamed and (not text or "\ufffd" in text[:200]):
        raise InputError("its compression is damaged")
    cut = [] if content.is_whole else [f"{CUT_SHORT}, so only its first rows were read"]
    processes: dict[str, frozenset[tuple[str, str]]] = {}
    try:
        reading = read_log(text, encodable(content.path.name), written_at, hints, processes)
    except UnknownInputError:
        return replace(read_job_log(text, content), problems=cut)
    problems = reading.problems + cut
    files = frozenset() if problems else content.starts | {content.file}
    runs = (replace(run, source_files=(content.file,)) for run in reading.records)
    fresh = [
        FreshResult(run, files, written_at, processes[run.run_id], content.path.parent)
        for run in runs
    ]
    return Reading(fresh, reading.notes, problems)


# A table can begin anywhere in a job's output, so any file may be a log.
LOGS = Importer[Any]("log", 256 * MIB, lambda start: True, _read, joined_files)
DUMPS = Importer[Any]("dump", 256 * MIB, looks_like_dump, read_dump_file, joined_files)


def read_log(
    text: str,
    name: str,
    written_at: datetime,
    hints: Hints,
    processes: dict[str, frozenset[tuple[str, str]]] | None = None,
) -> Reading[Run]:
    """`processes` gets the hosts and process ids of each run, by its id."""
    readers = list(_readers(text, hints))
    if not readers:
        raise UnknownInputError
    reading, tests, ranks, times = Reading[Run](), [], 0, LogTimes(text)
    for line, read in readers:
        where = f"the test at line {line}: " if len(readers) > 1 else ""
        try:
            tests.append(replace(read(), started_at=times.at(line)))
            reading.notes += tests[-1].notes
            if not tests[-1].results:
                reading.notes.append(f"{where}it has no row of a size above 0")
        except InputError as error:
            reading.problems.append(f"{where}{error}")
            continue
        if (ranks := ranks + len(tests[-1].setup.places)) > MAX_LOG_RANKS:
            raise InputError(
                f"its tests have more than the limit of {MAX_LOG_RANKS:,} ranks in all"
            )
    unnamed = [test.command for test in tests if not test.setup.places[0][0]]
    if hints.ranks and len(set(unnamed)) < len(unnamed):
        reading.notes.append(
            f"it repeats a test, and each repeat is taken to have {hints.ranks} ranks; if they "
            "differed, import them separately"
        )
    if sum(len(test.results) * len(test.setup.places) for test in tests) > MAX_ROWS:
        raise InputError(f"its ranks times its results exceed the limit of {MAX_ROWS:,}; split it")
    for (setup, repeat), parts in _by_run(tests).items():
        reading.records.append(run := _run(setup, repeat, parts, name, written_at))
        if processes is not None:
            hosts = [host.partition(".")[0] for host, _ in setup.places]
            tested = {test.pids for test, _ in parts}
            processes[run.run_id] = frozenset(
                (host, str(pid)) for pids in tested for host, pid in zip(hosts, pids, strict=False)
            )
    return reading


def _readers(text: str, hints: Hints) -> Iterator[tuple[int, Callable[[], LoggedTest]]]:
    for log_format in (one for one in _FORMATS if one.marker.search(text)):
        for table in log_format.tables_in(text):
            yield table.line, partial(log_format.read_test, table, hints)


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
    return with_debug_lines(ranks, [line for test in tests for line in test.debug])
