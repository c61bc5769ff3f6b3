"""A run as tables of 80 columns, the same whether it is live or read from a file."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from commbench.analysis.by_group import reported_sweeps
from commbench.analysis.choice import choose_chunk, chunk_sweeps, took_turns
from commbench.analysis.launches import pooled
from commbench.analysis.summary import Summary, summarize_sweep
from commbench.render.columns import Column, tables_for
from commbench.render.footnotes import row_footnotes
from commbench.render.text import note_lines, wrapped
from commbench.render.verdict import algo_lines, verdict_lines
from commbench.render.wording import (
    cap_name,
    few,
    mismatches,
    run_header,
    run_troubles,
    settings_name,
)
from commbench.spec.plan import Case
from commbench.spec.results import CaseResult, Run
from commbench.spec.units import (
    NATIVE,
    counted,
    format_bytes,
    format_seconds,
    rank_list,
    significant,
)


def run_lines(run: Run) -> list[str]:
    tables = Tables()
    lines = header_lines(run) + [line for text in mismatches(run) for line in note_lines(text)]
    for sweep in reported_sweeps(run):
        lines += tables.add(run, sweep)
    return lines + tables.footnotes() + closing_lines(run)


def header_lines(run: Run) -> list[str]:
    return [line for text in run_header(run) for line in wrapped(text, indent="  ")]


def closing_lines(run: Run) -> list[str]:
    """Trouble, then a sentence for each link and setting, on the largest message swept."""
    verdicts = {}
    choices = list(filter(None, map(choose_chunk, chunk_sweeps(pooled(run.results)))))
    for choice in choices:
        if choice.best.case.is_step or len(choice.candidates) > 1:
            verdicts[choice.best.case.unchunked().unsized()] = verdict_lines(choice)
    lines = [line for text in (*run_troubles(run), *_late_ranks(run)) for line in wrapped(text)]
    lines += [line for verdict in verdicts.values() for line in verdict]
    lines += algo_lines(choices)
    return ["", *lines[: None if lines[-1] else -1]] if lines else []


def _late_ranks(run: Run) -> Iterator[str]:
    rows = [row for sweep in reported_sweeps(run) for row in summarize_sweep(run, sweep)]
    delays_s = defaultdict(list)
    for row in rows:
        if row.late_rank is not None and row.late_s:
            delays_s[row.late_rank].append(row.late_s)
    for rank, late_s in sorted(delays_s.items()):
        own = sum(1 for row in rows if row.time_s and rank in (row.group_ranks or [rank]))
        yield (
            f"Rank {rank} on {run.ranks[rank].host} is steadily late in {len(late_s)} of "
            f"{counted(own, 'case')}, by about {format_seconds(statistics.median(late_s))}. Those "
            "times include the wait for it. Look for other work on its cores."
        )


class Tables:
    """Turns chunk sweeps into lines. Sweeps that belong together continue one table."""

    def __init__(self) -> None:
        self._section: Case | None = None
        self._footnotes: dict[str, None] = {}

    def add(self, run: Run, sweep: Sequence[CaseResult]) -> list[str]:
        rows = list(zip((one.case for one in sweep), summarize_sweep(run, sweep), strict=True))
        first = sweep[0].case.unchunked()
        several_algos = len({result.case.algo for result in run.results}) > 1
        main, *further = tables_for(first, run.expect_bit_s is not None, several_algos)
        first = replace(first, algo=NATIVE) if several_algos else first
        lines = []
        if not (first.measures_overlap or first.is_step):
            first = first.unsized().of_all_groups()
        if first != self._section:
            self._section = first
            lines += ["", *wrapped(_title(first, rows[0][1]), indent="  ")]
            lines += [*_group_lines(run, first), _heading(main)]
        for case, row in rows:
            lines += _row_lines(main, case, row)
            if case.uneven_bytes:
                lines += wrapped(f"{'':12}{cap_name(case)}", indent=" " * 12)
            if row.late_rank is not None:
                lines.append(f"{'':12}{_lateness(row)}")
        fine = [(case, row) for case, row in rows if row.status == "ok"]
        for columns in further if fine else ():
            lines += ["", _heading(columns)]
            lines += [line for case, row in fine for line in _row_lines(columns, case, row)]
        if fine and (remark := _remark(fine[0][1])):
            lines += ["", *wrapped(remark)]
        for case, row in rows:
            self._footnotes.update(dict.fromkeys(row_footnotes(case, row)))
        if not took_turns(sweep):
            self._footnotes[
                "These cases did not all take turns, for lack of memory, so step times may include "
                "drift. The best is chosen by exposed time."
            ] = None
        return lines

    def footnotes(self) -> list[str]:
        lines = [line for text in self._footnotes for line in note_lines(text)]
        return ["", *lines] if lines else []


def _group_lines(run: Run, case: Case) -> list[str]:
    lines = []
    for index, ranks in enumerate(run.groups_of(case) if case.groups else ()):
        if case.group_index in (None, index):
            hosts = few([run.ranks[rank].host for rank in ranks])
            lines += wrapped(f"  Group {index}: {rank_list(ranks)} on {hosts}", indent="    ")
    return lines


def _lateness(row: Summary) -> str:
    text = f"rank {row.late_rank} came {format_seconds(row.late_s or 0)} late"
    return text + (
        f"; the transfer took {format_seconds(row.transfer_s)}" if row.transfer_s else ""
    )


def _remark(row: Summary) -> str | None:
    """What was measured once for a whole sweep."""
    if row.broadcast_s is not None:
        return f"Initial parameter broadcast: {format_seconds(row.broadcast_s)}"
    if row.compute_loss is None or row.transfer_slowdown is None:
        return None
    return (
        f"Beside compute, a large transfer takes {row.transfer_slowdown:.2f} times as long, and "
        f"each second of transfer costs the compute {row.compute_loss:.2f} s."
    )


def _title(case: Case, row: Summary) -> str:
    if case.is_step or not case.measures_overlap:
        return settings_name(case)
    work = f"{significant(row.compute_flop / 1e9)} GFLOP" if row.compute_flop else case.compute
    subject = f"{case.benchmark} of {format_bytes(case.size_bytes)}"
    return f"{settings_name(replace(case, compute=None), subject)}, beside {work} of compute"


def _line(columns: Sequence[Column], cells: Sequence[str]) -> str:
    """A cell that is too wide takes room from the gaps after it."""
    line, edge = cells[0], columns[0].width
    for column, cell in zip(columns[1:], cells[1:], strict=True):
        edge += column.width + 1
        line += " " + cell.rjust(edge - len(line) - 1)
    return line.rstrip()


def _heading(columns: Sequence[Column]) -> str:
    return _line(columns, [column.title for column in columns])


def _row_lines(columns: Sequence[Column], case: Case, row: Summary) -> list[str]:
    if row.status == "ok":
        *cells, last = (column.cell(case, row) for column in columns)
        # Only the last cell can have several lines.
        first, *more = last.split("\n")
        line = _line(columns, [*cells, first])
        return [line, *(" " * (len(line) - len(first)) + one for one in more)]
    naming = [column for column in columns if column.names_case]
    start = _line(naming, [column.cell(case, row) for column in naming])
    status = "WRONG" if row.status == "wrong" else row.status
    return wrapped(f"{start}  {status}: {row.reason}", indent=" " * 12)
