"""A run's tables as data, for Markdown and the report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from commbench.render.table_row import Columns, TableRow
from commbench.reports.views import View
from commbench.text.table import Column


@dataclass(frozen=True)
class Section:
    heading: Sequence[str]
    # The main table first.
    tables: Sequence[Columns]
    rows: Sequence[TableRow]


def sections_of(view: View) -> Iterator[Section]:
    listed = (row for rows in view.sweeps() for row in rows if row.is_listed)
    for _, group in groupby(listed, lambda row: row.section):
        first, *_ = rows = list(group)
        naming: list[Column[Any]] = list(first.naming_columns())
        if first.swept_settings:
            naming.insert(1, Column("settings", 0, lambda row: row.swept_settings, left=True))
        if tables := [[*naming, *columns] for columns in first.tables()]:
            if any(map(_remarks, rows)):
                tables[0].append(Column("remarks", 0, _remarks, left=True))
            yield Section(first.heading(), tables, rows)


def _remarks(row: TableRow) -> str:
    return "; ".join(filter(None, (row.problem, *row.row_notes())))
