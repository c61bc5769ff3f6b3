"""What a row says about its table. The terminal, Markdown and the report all follow it."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from commbench.analysis.row import Row
from commbench.text.table import Column

Columns = Sequence[Column[Any]]


class TableRow(Row):
    def naming_columns(self) -> Columns:
        """What a row shows even if it has no results."""
        raise NotImplementedError

    def tables(self) -> Sequence[Columns]:
        """The columns of each table, after the naming ones. Each must fit 80 characters.

        The first answers the user's question. The others are shown with --verbose.
        """
        raise NotImplementedError

    def heading(self) -> list[str]:
        raise NotImplementedError

    @property
    def section(self) -> Hashable:
        """Consecutive sweeps with the same one continue one table."""
        return type(self).__name__

    @property
    def swept_settings(self) -> str | None:
        """What tells its sweep from the others in the same table."""
        return None

    @property
    def is_listed(self) -> bool:
        return True

    @property
    def problem(self) -> str:
        """What is shown in place of its figures, if it has none."""
        return ""

    @property
    def lone_problem(self) -> str | None:
        """A problem that belongs to no table."""
        return None

    @property
    def detail(self) -> str | None:
        """A further note under the row, for --verbose."""
        return None

    def row_notes(self) -> Iterator[str]:
        yield from ()

    @property
    def sweep_note(self) -> str | None:
        """What was measured once for the whole sweep."""
        return None

    def warnings(self) -> Iterator[str]:
        """What a reader must know before relying on a row that was timed."""
        yield from ()

    def footnotes(self) -> Iterator[str]:
        """The details of such a row, for --verbose."""
        yield from ()
