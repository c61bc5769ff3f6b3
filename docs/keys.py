"""Writes keys.md from the declarations of settings and metrics. Run it with `make docs`.

A `#:` comment in a class describes the declarations below it, up to the next blank line or `#:`.
"""

import ast
import inspect
from collections.abc import Iterator
from pathlib import Path

from commbench.analysis.row import Row
from commbench.core.case import Case, case_settings, case_types
from commbench.core.errors import flag_of
from commbench.core.settings import settings_of
from commbench.core.world import World
from commbench.reports.rows import summary_keys

PAGE = Path(__file__).with_suffix(".md")
_INTRODUCTION = """# Keys

These are the keys of the [summary rows](results.md#summary-rows). [Method](method.md) defines the
figures. This page is generated from the code by `make docs`.
"""
# The heading for each class of rows, in the page's order.
_HEADINGS = {
    "Row": "Every row",
    "Summary": "Every benchmark",
    "CollectiveSummary": "Collectives",
    "StepSummary": "Training steps",
    "StrategySummary": "Training steps",
    "ThreeDSummary": "Training steps",
    "DdpSummary": "`ddp-step` and `tune`",
    "TuneSummary": "`ddp-step` and `tune`",
    "ReplaySummary": "`replay`",
    "JobRow": "Every row of a job",
    "CauseRow": "A job's rows with the scope `cause`",
    "RoleRow": "A job's rows with the scope `role`",
    "RankRow": "A job's rows with the scope `rank`",
    "CollectiveRow": "A job's rows with the scope `collective`",
    "KernelRow": "A job's rows with the scope `kernel`",
    "CapRow": "A job's rows with the scope `bucket`",
    "StateRow": "Rows of a snapshot, with the scope `state`",
    "JobCapSummary": "Rows of `tune -- COMMAND`, with the scope `job`",
}


def _declared_name(statement: ast.stmt) -> str | None:
    match statement:
        case ast.FunctionDef(name=name) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
        case ast.Assign(targets=[ast.Name(id=name)]):
            return name
    return None


def _table_rows(owner: type) -> Iterator[str]:
    lines = inspect.getsourcelines(owner)[0]
    (tree,) = ast.parse("".join(lines)).body
    assert isinstance(tree, ast.ClassDef)
    entries: list[tuple[list[str], str]] = []
    names, end = list[str](), 0
    for statement in tree.body:
        above = [line.strip() for line in lines[end : statement.lineno - 1]]
        if comment := [line[3:] for line in above if line.startswith("#: ")]:
            entries.append((names := [], " ".join(comment).rstrip(".")))
        elif "" in above:
            names = []
        if (name := _declared_name(statement)) and name in summary_keys():
            names.append(f"`{name}`")
        end = statement.end_lineno or end
    yield from (f"| {' '.join(names)} | {text} |" for names, text in entries)


def _subclasses(base: type) -> Iterator[type]:
    yield base
    children: list[type] = base.__subclasses__()
    for one in children:
        yield from _subclasses(one)


def _flags() -> str:
    flags = {
        name: one for name, one in (settings_of(World) | case_settings()).items() if one.values
    }
    same = [f"`{name}`" for name, one in flags.items() if one.option in (None, name)]
    other = [
        f"`{name}` (`{flag_of(one.option)}`)"
        for name, one in flags.items()
        if one.option and one.option != name
    ]
    return f"These have the value of their flag, which `--help` explains: {' '.join(same + other)}."


def page() -> str:
    summary_keys()
    cases: list[type] = [World, Case, *dict.fromkeys(case_types().values())]
    sections = {"Settings": [row for case in cases for row in _table_rows(case)]}
    classes = {one.__name__: one for one in _subclasses(Row)}
    for name, heading in _HEADINGS.items():
        sections.setdefault(heading, []).extend(_table_rows(classes[name]))
    sections["Settings"] += ["", _flags()]
    parts = (
        "\n".join([f"## {heading}", "", "| Keys | Meaning |", "|---|---|", *rows, ""])
        for heading, rows in sections.items()
    )
    return "\n".join([_INTRODUCTION, *parts])


if __name__ == "__main__":
    PAGE.write_text(page())
