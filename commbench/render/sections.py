"""A run's tables as data, for Markdown and the report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from commbench.analysis.summary import Columns, Summary, summarize_sweeps
from commbench.core.results import Run
from commbench.text.table import Column
from commbench.text.wording import joined


@dataclass(frozen=True)
class Section:
    heading: Sequence[str]
    # The main table first.
    tables: Sequence[Columns]
    rows: Sequence[Summary]


def sweeps_in_reading_order(run: Run) -> list[list[Summary]]:
    """A log has in-place and out-of-place results side by side; here each gets a table."""
    sweeps = summarize_sweeps(run)
    if not (run.is_imported and all(rows[0].is_benchmark for rows in sweeps)):
        return sweeps
    kinds = [(row.case.benchmark, row.case.unsized()) for row, *_ in sweeps]
    firsts = {key: index for index, two in reversed(list(enumerate(kinds))) for key in two}
    order = sorted(range(len(sweeps)), key=lambda n: [firsts[key] for key in kinds[n]])
    return [sweeps[index] for index in order]


def row_problem(row: Summary) -> str:
    return "" if row.status == "ok" else f"{row.status_name}: {row.reason}"


def run_sections(run: Run) -> Iterator[Section]:
    listed = (row for rows in sweeps_in_reading_order(run) for row in rows if row.is_listed)
    for _, group in groupby(listed, lambda row: row.section):
        first, *_ = rows = list(group)
        naming: list[Column[Any]] = list(first.naming_columns())
        if first.subheading:
            naming.insert(1, Column("settings", 0, _settings, left=True))
        if tables := [[*naming, *columns] for columns in first.tables()]:
            if any(map(_remarks, rows)):
                tables[0].append(Column("remarks", 0, _remarks, left=True))
            yield Section(first.heading(), tables, rows)


def _settings(row: Summary) -> str:
    return joined(*row.case.sweep_key().labels.values()) or "default"


def _remarks(row: Summary) -> str:
    return "; ".join(filter(None, (row_problem(row), *row.row_notes())))
