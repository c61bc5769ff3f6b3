"""A run as tables of 80 characters, the same whether it is live or read from a file."""

from collections.abc import Sequence

from commbench.analysis.findings import late_ranks, mismatches
from commbench.analysis.summary import Summary, summarize_run, summary_type, verdicts
from commbench.core.case import Case
from commbench.core.results import Run
from commbench.render.footnotes import run_notes
from commbench.render.run_header import run_header, run_problems
from commbench.render.sections import row_problem, sweeps_in_reading_order
from commbench.text.table import heading_line, row_lines, table_lines
from commbench.text.wording import note_lines, wrapped

_INDENT = " " * 12


def run_lines(run: Run, verbose: bool = False) -> list[str]:
    tables = Tables(verbose)
    lines = header_lines(run) + [line for text in mismatches(run) for line in note_lines(text)]
    body = [line for rows in sweeps_in_reading_order(run) for line in tables.add(rows)]
    body += tables.last_lines(run)
    # A benchmark prints its tables while it runs, so its answer can only come last.
    if all(row.is_benchmark for row in summarize_run(run)):
        return lines + body + closing_lines(run)
    return lines + closing_lines(run) + body


def overview_lines(runs: Sequence[Run]) -> list[str]:
    kinds = {result.case.kind: None for run in runs for result in run.results}
    overviews = dict.fromkeys(summary_type(kind).overview for kind in kinds)
    return [line for overview in overviews for line in overview(runs)]


def header_lines(run: Run) -> list[str]:
    return [line for text in run_header(run) for line in wrapped(text, indent="  ")]


def troubles(run: Run) -> list[str]:
    return [*run_problems(run), *(f"{one.message} {one.remedy}" for one in late_ranks(run))]


def benchmarks_own_lines(run: Run) -> list[str]:
    kinds = dict.fromkeys(summary_type(result.case.kind) for result in run.results)
    return [line for kind in kinds for line in kind.closing_lines(run)]


def closing_lines(run: Run) -> list[str]:
    lines = [line for text in troubles(run) for line in ("", *wrapped(text))]
    for verdict in verdicts(run):
        lines += ["", *wrapped(verdict.sentence)]
        # The line to paste is never wrapped.
        lines += ["", f"    {verdict.code}"] if verdict.code else []
    return lines


class Tables:
    """Turns sweeps into lines. Sweeps that belong together continue one table."""

    def __init__(self, verbose: bool) -> None:
        self._verbose = verbose
        self._section: Case | None = None

    def add(self, sweep: Sequence[Summary]) -> list[str]:
        if not (rows := [row for row in sweep if row.is_listed]):
            return []
        first = rows[0]
        if first.run.is_imported and not first.case.size_bytes and first.status != "ok":
            return ["", *wrapped(f"{first.case.benchmark} {row_problem(first)}", "  ")]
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
        lines += wrapped(first.subheading or "")
        for row in rows:
            if row.status == "ok":
                lines += row_lines(main, row)
            else:
                (start,) = row_lines(naming, row)
                lines += wrapped(f"{start}  {row_problem(row)}", _INDENT)
            lines += [line for text in row.row_notes() for line in wrapped(_INDENT + text, _INDENT)]
        if self._verbose and (good := [row for row in rows if row.status == "ok"]):
            lines += [line for columns in further for line in ("", *table_lines(columns, good))]
            if sweep_note := good[0].sweep_note:
                lines += ["", *wrapped(sweep_note)]
        return lines

    def last_lines(self, run: Run) -> list[str]:
        notes = [line for text in run_notes(run, self._verbose) for line in note_lines(text)]
        return [*benchmarks_own_lines(run), *([""] if notes else []), *notes]
