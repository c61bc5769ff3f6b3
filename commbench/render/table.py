"""A run as tables of 80 columns, the same whether it is live or read from a file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from commbench.analysis.by_group import reported_sweeps
from commbench.analysis.choice import took_turns
from commbench.analysis.findings import late_ranks, mismatches
from commbench.analysis.summary import Summary, summarize_sweep
from commbench.benchmarks.pairs.summary import pair_lines
from commbench.core.plan import Case
from commbench.core.results import CaseResult, Run
from commbench.core.text import few, note_lines, rank_list, wrapped
from commbench.core.units import NATIVE, format_bytes, format_seconds, significant
from commbench.render.columns import Column, tables_for
from commbench.render.footnotes import row_footnotes
from commbench.render.verdict import verdicts
from commbench.render.wording import cap_name, run_header, run_troubles, settings_name


def run_lines(run: Run) -> list[str]:
    tables = Tables()
    lines = header_lines(run) + [line for text in mismatches(run) for line in note_lines(text)]
    for sweep in _in_reading_order(run):
        lines += tables.add(run, sweep)
    return lines + tables.last_lines(run) + closing_lines(run)


def _in_reading_order(run: Run) -> list[list[CaseResult]]:
    """A log has its placements side by side; here each gets a table."""
    sweeps = reported_sweeps(run)
    if not run.is_imported:
        return sweeps
    kinds = [(one.case.benchmark, one.case.unsized()) for one, *_ in sweeps]
    firsts = {key: index for index, two in reversed(list(enumerate(kinds))) for key in two}
    order = sorted(range(len(sweeps)), key=lambda n: [firsts[key] for key in kinds[n]])
    return [sweeps[index] for index in order]


def header_lines(run: Run) -> list[str]:
    return [line for text in run_header(run) for line in wrapped(text, indent="  ")]


def closing_lines(run: Run) -> list[str]:
    late = (f"{one.message} {one.remedy}" for one in late_ranks(run))
    lines = [line for text in (*run_troubles(run), *late) for line in wrapped(text)]
    for verdict in verdicts(run):
        lines += wrapped(verdict.sentence)
        # The line to paste is never wrapped.
        lines += ["", f"    {verdict.code}", ""] if verdict.code else []
    return ["", *lines[: None if lines[-1] else -1]] if lines else []


class Tables:
    """Turns chunk sweeps into lines. Sweeps that belong together continue one table."""

    def __init__(self) -> None:
        self._section: Case | None = None
        self._footnotes: dict[str, None] = {}

    def add(self, run: Run, sweep: Sequence[CaseResult]) -> list[str]:
        rows = list(zip((one.case for one in sweep), summarize_sweep(run, sweep), strict=True))
        for case, row in rows:
            self._footnotes.update(dict.fromkeys(row_footnotes(case, row)))
        first = sweep[0].case.unchunked()
        if first.between:
            # A pair's row needs several rounds' results, so all come at the end.
            return []
        if not first.size_bytes and run.is_imported and rows[0][1].status != "ok":
            row = rows[0][1]
            return ["", *wrapped(f"{first.benchmark} {_status(row)}: {row.reason}", indent="  ")]
        several_algos = not run.is_imported and len({one.case.algo for one in run.results}) > 1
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
        if not took_turns(sweep):
            self._footnotes[
                "These cases did not all take turns, for lack of memory, so step times may include "
                "drift. The best is chosen by exposed time."
            ] = None
        return lines

    def last_lines(self, run: Run) -> list[str]:
        lines = [line for text in self._footnotes for line in note_lines(text)]
        return pair_lines(run) + (["", *lines] if lines else [])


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
    return wrapped(f"{start}  {_status(row)}: {row.reason}", indent=" " * 12)


def _status(row: Summary) -> str:
    return "WRONG" if row.status == "wrong" else row.status
