"""The one table renderer. Widths are fixed, so that rows can be printed as they arrive."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

ABSENT = "-"
Row = TypeVar("Row")


@dataclass(eq=False)
class Column(Generic[Row]):
    title: str
    width: int
    value: Callable[[Row], Any]
    show: Callable[[Any], str] = str
    left: bool = False

    def cell(self, row: Row) -> str:
        value = self.value(row)
        return ABSENT if value is None else self.show(value)

    def titled(self, title: str) -> Column[Row]:
        return Column(title, self.width, self.value, self.show, self.left)


def table_lines(columns: Sequence[Column[Row]], rows: Iterable[Row]) -> list[str]:
    return [heading_line(columns), *(line for row in rows for line in row_lines(columns, row))]


def heading_line(columns: Sequence[Column[Row]]) -> str:
    return _line(columns, [column.title for column in columns])


def row_lines(columns: Sequence[Column[Row]], row: Row) -> list[str]:
    """Only the last cell can have several lines."""
    *cells, last = (column.cell(row) for column in columns)
    first, *more = last.split("\n")
    line = _line(columns, [*cells, first])
    return [line, *(" " * (len(line) - len(first)) + one for one in more)]


def _line(columns: Sequence[Column[Row]], cells: Sequence[str]) -> str:
    """A cell that is too wide takes room from the gaps after it."""
    line, start = "", 0
    for column, cell in zip(columns, cells, strict=True):
        width = max(column.width, len(column.title))
        line = f"{line.ljust(start if column.left else start + width - len(cell))} {cell}"
        start += width + 1
    return line[1:].rstrip()
