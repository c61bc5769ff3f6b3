"""A result as tables of 80 characters, the same whether it is live or read from a file."""

from collections.abc import Hashable, Sequence

from commbench.core.results import Result, runs_among
from commbench.diagnosis.kinds.hosts import mismatches
from commbench.render.benchmark_row import shown_sweeps
from commbench.render.table_row import TableRow
from commbench.reports.views import View, view_of
from commbench.text.table import heading_line, row_lines, table_lines
from commbench.text.wording import note_lines, wrapped

_INDENT = " " * 12


def run_lines(result: Result, verbose: bool = False) -> list[str]:
    view, tables = view_of(result), Tables(verbose)
    lines = header_lines(view) + [line for text in mismatches(result) for line in note_lines(text)]
    body = [line for rows in view.sweeps() for line in tables.add(rows)] + tables.last_lines(view)
    answer = answer_lines(view)
    return lines + (answer + body if view.leads_with_answer else body + answer)


def overview_lines(results: Sequence[Result]) -> list[str]:
    runs = runs_among(results)
    overviews = dict.fromkeys(rows[0].overview for run in runs for rows in shown_sweeps(run))
    return [line for overview in overviews for line in overview(runs)]


def header_lines(view: View) -> list[str]:
    return [line for text in view.header() for line in wrapped(text, indent="  ")]


def answer_lines(view: View) -> list[str]:
    lines = [line for text in view.problems() for line in ("", *wrapped(text))]
    for verdict in view.answers():
        # The line to paste is never wrapped.
        if verdict.label:
            first, *rest = wrapped(_INDENT + verdict.sentence, _INDENT)
            lines += [f"{verdict.label:>10}  {first.lstrip()}", *rest]
            lines += [f"{_INDENT}  {verdict.code}"] if verdict.code else []
            continue
        lines += ["", *wrapped(verdict.sentence)]
        lines += ["", f"    {verdict.code}"] if verdict.code else []
    return lines


class Tables:
    """Turns sweeps into lines. Sweeps that belong together continue one table."""

    def __init__(self, verbose: bool) -> None:
        self._verbose = verbose
        self._section: Hashable = None

    def add(self, sweep: Sequence[TableRow]) -> list[str]:
        if not (rows := [row for row in sweep if row.is_listed]):
            return []
        first = rows[0]
        if first.lone_problem:
            return ["", *wrapped(first.lone_problem, "  ")]
        if not (tables := first.tables()):
            return []
        naming, lines = first.naming_columns(), []
        main, *further = ([*naming, *columns] for columns in tables)
        if first.section != self._section or (further and self._verbose):
            self._section = first.section
            title, *more = first.heading()
            lines += ["", *wrapped(title, "  ")]
            lines += [line for text in more for line in wrapped(f"  {text}", "    ")]
            lines.append(heading_line(main))
        lines += wrapped(f"With {first.swept_settings}:") if first.swept_settings else []
        for row in rows:
            if not row.problem:
                lines += row_lines(main, row)
            else:
                (start,) = row_lines(naming, row)
                lines += wrapped(f"{start}  {row.problem}", _INDENT)
            notes = filter(None, [*row.row_notes(), row.detail if self._verbose else None])
            lines += [line for text in notes for line in wrapped(_INDENT + text, _INDENT)]
        if self._verbose and (good := [row for row in rows if not row.problem]):
            lines += [line for columns in further for line in ("", *table_lines(columns, good))]
            if sweep_note := good[0].sweep_note:
                lines += ["", *wrapped(sweep_note)]
        return lines

    def last_lines(self, view: View) -> list[str]:
        notes = [line for text in view.notes(self._verbose) for line in note_lines(text)]
        return [*view.last_table(), *([""] if notes else []), *notes]
