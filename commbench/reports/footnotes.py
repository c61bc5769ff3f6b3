"""The notes below a run's tables, the most important first."""

from collections.abc import Iterable, Iterator, Sequence

from commbench.analysis.choice import TIE_SHARE, UNCLEAR, were_interleaved
from commbench.analysis.overlap import WIDE_OVERLAP_INTERVAL
from commbench.analysis.stopping import SUFFICIENT_OVERLAP_WIDTH, seconds_for
from commbench.core.plan import MIN_ROUNDS
from commbench.core.platforms import platforms
from commbench.core.results import Result, Run
from commbench.core.units import MIB, format_duration, format_rate
from commbench.diagnosis.kinds.hosts import busy_hosts
from commbench.jobs.collective_rows import collective_rows
from commbench.jobs.rank_rows import rank_rows
from commbench.jobs.record import Job
from commbench.jobs.role_rows import role_rows
from commbench.jobs.rows import JobRow
from commbench.render.benchmark_row import BenchmarkRow, shown_sweeps

MAX_NOTES = 2
# How far from an emulated rate a transfer may be before the table says so.
RATE_EXCESS, RATE_SHORTFALL = 1.05, 0.9
NOTABLE_STEAL, NOTABLE_OVERRUN = 0.03, 1.1


def run_notes(run: Run, verbose: bool) -> list[str]:
    sweeps = shown_sweeps(run)
    timed = [row for rows in sweeps for row in rows if row.time_s is not None]
    warnings = (
        *(one.text for one in busy_hosts(run)),
        *(text for rows in sweeps for text in _sweep_warnings(rows)),
        *_platform_warnings(run, timed),
        *(text for row in timed for text in _warnings(row)),
        *_rate_warnings(row.expect_share for row in timed),
    )
    # `tune -- COMMAND` has no flags for more precision, and explains its table itself.
    own = [row for row in timed if not row.case.is_in_job]
    notes = *_precision(run, own), *(text for row in own for text in _legend(row))
    return _shown(warnings, notes, (text for row in timed for text in _details(row)), verbose)


def job_notes(job: Job, verbose: bool) -> list[str]:
    rows = *rank_rows(job), *role_rows(job), *collective_rows(job)
    warnings = (
        *_platform_warnings(job, rows),
        *(text for row in rows for text in row.warnings()),
        *_rate_warnings(row.expect_share for row in collective_rows(job)),
    )
    return _shown(warnings, (), (text for row in rows for text in row.footnotes()), verbose)


def _shown(
    warnings: Sequence[str], notes: Sequence[str], details: Iterable[str], verbose: bool
) -> list[str]:
    """Without `verbose`, only the first few, and none of the details."""
    if verbose:
        return _distinct(*warnings, *notes, *details)
    shown = _distinct(*warnings, *notes)[:MAX_NOTES]
    if len(set(warnings)) > MAX_NOTES:
        shown[-1] += " --verbose has more warnings."
    return shown


def _distinct(*texts: str) -> list[str]:
    return list(dict.fromkeys(texts))


def _sweep_warnings(rows: Sequence[BenchmarkRow]) -> Iterator[str]:
    if not were_interleaved(row.result for row in rows):
        yield (
            "For lack of memory these cases were not all timed in the same rounds, so times may "
            "include drift. The best is chosen by exposed time."
        )


def _platform_warnings(result: Result, rows: Sequence[BenchmarkRow | JobRow]) -> Iterator[str]:
    if rows and (platform := platforms().get(result.expect_platform or "")):
        is_used = any(row.expect_bit_s for row in rows)
        yield f"{platform.figure}.{'' if is_used else ' This run has no such test.'}"


def _warnings(row: BenchmarkRow) -> Iterator[str]:
    if (row.steal_share or 0) > NOTABLE_STEAL:
        yield (
            f"The host took over {NOTABLE_STEAL:.0%} of this virtual machine's CPU time during "
            "some cases (steal_share in JSON), which slows them. Rerun to confirm."
        )
    if row.run.is_imported and not row.checked:
        yield "Some of these results were not checked by the tool that printed them."
    yield from row.warnings()
    if row.emulated and row.message and not row.run.is_imported:
        yield from _emulation_warnings(row, *row.message)


def _rate_warnings(expect_shares: Iterable[float | None]) -> Iterator[str]:
    if any((share or 0) > RATE_EXCESS for share in expect_shares):
        yield (
            "Bus bandwidth can exceed a link's rate if ranks share a host, if a host has several "
            "links, or if switches do the reduction."
        )


def _precision(run: Run, rows: Sequence[BenchmarkRow]) -> Iterator[str]:
    """What the intervals leave open, and what would narrow them."""
    if run.is_imported or not rows:
        return
    if run.outcome == "complete" and (advice := _more_time(run, rows)):
        yield advice
    if any(row.launches == 1 and not row.case.measures_exposure and row.time_lo_s for row in rows):
        yield (
            "The intervals cover this launch only. The next one can fall outside them; "
            "--launches 5 measures by how much."
        )


def _more_time(run: Run, rows: Sequence[BenchmarkRow]) -> str | None:
    limit_s, elapsed_s = run.sampling.time_limit_s, run.elapsed_s
    overrun = ""
    if limit_s and elapsed_s and elapsed_s > NOTABLE_OVERRUN * limit_s:
        overrun = f"The setup and one round took {elapsed_s:.0f} s, more than --time allows. "
    factor, gains = 4.0, []
    if any(row.time_lo_s is None for row in rows):
        factor = max(MIN_ROUNDS / min(row.samples for row in rows), 1)
        gains.append(f"give every time an interval, which needs {MIN_ROUNDS} iterations")
    else:
        overlaps = (row.overlap_estimate for row in rows if row.has_telling_overlap)
        width = max((one.width for one in overlaps if one), default=0.0)
        if width > SUFFICIENT_OVERLAP_WIDTH or (width and limit_s):
            gains.append(f"halve the overlap intervals (now up to {100 * width:.0f} points wide)")
        if any(row.ranking == UNCLEAR for row in rows):
            gains.append("make the unclear rankings twice as precise")
        if limit_s and elapsed_s and not gains:
            if elapsed_s < limit_s / 2:
                return "The run ended early, because more time would change little."
            gains.append("at best halve the intervals")
    if not gains:
        return None
    flag = f"--iters {round(factor * min(row.samples for row in rows))}"
    if elapsed_s and not run.sampling.iters:
        flag = f"--time {format_duration(seconds_for(run, factor))}"
    return f"{overrun}{flag} would {', and '.join(gains)}."


def _legend(row: BenchmarkRow) -> Iterator[str]:
    """Explains the main table."""
    if row.overlap is not None:
        yield (
            "exposed = time with communication - compute time; overlap = 1 - exposed / the time "
            "of the transfers alone."
        )
    if row.overlap_uncertain and not row.comm_negligible:
        yield (
            f"? marks an overlap too uncertain to rely on: its interval is missing, or wider than "
            f"{100 * WIDE_OVERLAP_INTERVAL:.0f} points."
        )
    if row.expect_share is not None:
        what = "the bus bandwidth of the transfers alone" if row.comm_s else "busbw"
        yield f"expected is {what} as a percentage of {format_rate(row.expect_bit_s)}."
    if row.launches > 1:
        yield "A time is the median of the launches' medians; its interval is from their spread."
    if row.run.is_imported:
        yield f"An imported time is the log's own ({row.statistic}), with no samples or interval."


def _details(row: BenchmarkRow) -> Iterator[str]:
    if row.emulated:
        yield "* marks an emulated link: real TCP traffic, limited to that rate per rank."
    if row.ranking:
        yield (
            f"tie = shown to be within {TIE_SHARE:.0%} of the fastest; a percentage = shown to be "
            "that much slower; unclear = too few samples for either."
        )
    yield from row.footnotes()
    if (row.overlap or 0) < 0:
        yield (
            "Overlap below zero means that overlapping was slower than running compute and "
            "communication in sequence, as when both need the same cores."
        )
    if (row.overlap or 0) > 1:
        yield "Overlap above 100% is noise: compute alone took longer than with communication."


def _emulation_warnings(row: BenchmarkRow, sent_bytes: int, time_s: float) -> Iterator[str]:
    case = row.case
    ratio = case.wire_s(row.world.world_size) * sent_bytes / case.size_bytes / time_s
    is_one_message = case.nominal_chunk_bytes >= case.size_bytes
    if ratio > RATE_EXCESS:
        yield (
            f"Some transfers ran faster than {case.link}: the first 100 KB of a burst are not "
            f"limited."
        )
    elif ratio < RATE_SHORTFALL and is_one_message and sent_bytes >= MIB:
        yield (
            f"Some transfers stayed well under {case.link}: the cores or the library's "
            "algorithm limited their speed, not only the link."
        )
