"""A run as tables of 80 characters, the same whether it is live or read from a file."""

from collections.abc import Sequence

from commbench.analysis.choice import were_interleaved
from commbench.analysis.findings import late_ranks, mismatches
from commbench.analysis.summary import Summary, summarize_sweeps, summary_type, verdicts
from commbench.core.case import Case
from commbench.core.results import Run
from commbench.core.table import heading_line, row_lines, table_lines
from commbench.core.text import note_lines, wrapped
from commbench.render.footnotes import row_footnotes
from commbench.render.run_header import run_header, run_problems

_INDENT = " " * 12


def run_lines(run: Run) -> list[str]:
    tables = Tables()
    lines = header_lines(run) + [line for text in mismatches(run) for line in note_lines(text)]
    for rows in _in_reading_order(run):
        lines += tables.add(rows)
    return lines + tables.last_lines(run) + closing_lines(run)


def _in_reading_order(run: Run) -> list[list[Summary]]:
    """A log has in-place and out-of-place results side by side; here each gets a table."""
    sweeps = summarize_sweeps(run)
    if not run.is_imported:
        return sweeps
    kinds = [(row.benchmark, row.case.unsized()) for row, *_ in sweeps]
    firsts = {key: index for index, two in reversed(list(enumerate(kinds))) for key in two}
    order = sorted(range(len(sweeps)), key=lambda n: [firsts[key] for key in kinds[n]])
    return [sweeps[index] for index in order]


def header_lines(run: Run) -> list[str]:
    return [line for text in run_header(run) for line in wrapped(text, indent="  ")]


def closing_lines(run: Run) -> list[str]:
    late = (f"{one.message} {one.remedy}" for one in late_ranks(run))
    lines = [line for text in (*run_problems(run), *late) for line in wrapped(text)]
    for verdict in verdicts(run):
        lines += wrapped(verdict.sentence)
        # The line to paste is never wrapped.
        lines += ["", f"    {verdict.code}", ""] if verdict.code else []
    return ["", *lines[: None if lines[-1] else -1]] if lines else []


class Tables:
    """Turns sweeps into lines. Sweeps that belong together continue one table."""

    def __init__(self) -> None:
        self._section: Case | None = None
        self._footnotes: list[str] = []

    def add(self, rows: Sequence[Summary]) -> list[str]:
        first = rows[0]
        self._footnotes += [text for row in rows for text in row_footnotes(row)]
        if not were_interleaved(row.result for row in rows):
            self._footnotes.append(
                "For lack of memory these cases were not all timed in the same rounds, so times "
                "may include drift. The best is chosen by exposed time."
            )
        if first.run.is_imported and not first.size_bytes and first.status != "ok":
            return ["", *wrapped(f"{first.benchmark} {first.status_name}: {first.reason}", "  ")]
        if not (tables := first.tables()):
            return []
        naming, lines = first.naming_columns(), []
        main, *further = ([*naming, *columns] for columns in tables)
        if first.section != self._section:
            self._section = first.section
            lines += ["", *first.heading(), heading_line(main)]
        for row in rows:
            if row.status == "ok":
                lines += row_lines(main, row)
            else:
                (start,) = row_lines(naming, row)
                lines += wrapped(f"{start}  {row.status_name}: {row.reason}", _INDENT)
            lines += [line for text in row.row_notes() for line in wrapped(_INDENT + text, _INDENT)]
        if good := [row for row in rows if row.status == "ok"]:
            lines += [line for columns in further for line in ("", *table_lines(columns, good))]
            if sweep_note := good[0].sweep_note:
                lines += ["", *wrapped(sweep_note)]
        return lines

    def last_lines(self, run: Run) -> list[str]:
        kinds = dict.fromkeys(summary_type(result.case.benchmark) for result in run.results)
        lines = [line for kind in kinds for line in kind.closing_lines(run)]
        notes = [line for text in dict.fromkeys(self._footnotes) for line in note_lines(text)]
        return [*lines, "", *notes] if notes else lines
