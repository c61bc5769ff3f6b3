"""A run as Markdown to paste into a document: the answer, then the tables that the terminal has."""

from collections.abc import Iterator

from commbench.analysis.findings import mismatches
from commbench.analysis.summary import verdicts
from commbench.core.results import Run
from commbench.render.export import markdown_table, markdown_text
from commbench.render.footnotes import run_notes
from commbench.render.run_header import run_header
from commbench.render.run_tables import benchmarks_own_lines, troubles
from commbench.render.sections import run_sections


def run_markdown(run: Run, verbose: bool) -> str:
    return "\n\n".join(_blocks(run, verbose)) + "\n"


def _blocks(run: Run, verbose: bool) -> Iterator[str]:
    yield from map(markdown_text, troubles(run))
    for verdict in verdicts(run):
        yield markdown_text(verdict.sentence)
        if verdict.code:
            yield f"    {verdict.code}"
    for section in run_sections(run):
        yield from map(markdown_text, section.heading)
        for columns in section.tables[: None if verbose else 1]:
            cells = [[column.cell(row).strip() for column in columns] for row in section.rows]
            titles, left = [one.title for one in columns], [one.left for one in columns]
            yield markdown_table(titles, cells, left).rstrip()
    if lines := [f"    {line}" for line in benchmarks_own_lines(run) if line]:
        yield "\n".join(lines)
    for text in (*mismatches(run), *run_notes(run, verbose)):
        yield f"Note: {markdown_text(text)}"
    yield markdown_text(". ".join(run_header(run)) + ".")
