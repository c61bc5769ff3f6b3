"""A run as Markdown to paste into a document: the answer, then the tables that the terminal has."""

from collections.abc import Iterator

from commbench.core.results import Result
from commbench.diagnosis.kinds.hosts import mismatches
from commbench.render.export import markdown_table, markdown_text
from commbench.reports.sections import sections_of
from commbench.reports.views import View, view_of


def run_markdown(result: Result, verbose: bool) -> str:
    return "\n\n".join(_blocks(view_of(result), verbose)) + "\n"


def _blocks(view: View, verbose: bool) -> Iterator[str]:
    yield from map(markdown_text, view.problems())
    for verdict in view.answers():
        yield markdown_text(verdict.text)
        if verdict.code:
            yield f"    {verdict.code}"
    for section in sections_of(view):
        yield from map(markdown_text, section.heading)
        for columns in section.tables[: None if verbose else 1]:
            cells = [[column.cell(row).strip() for column in columns] for row in section.rows]
            titles, left = [one.title for one in columns], [one.left for one in columns]
            yield markdown_table(titles, cells, left).rstrip()
    if lines := [f"    {line}" for line in view.last_table() if line]:
        yield "\n".join(lines)
    for text in (*mismatches(view.run), *view.notes(verbose)):
        yield f"Note: {markdown_text(text)}"
    yield markdown_text(". ".join(view.header()) + ".")
