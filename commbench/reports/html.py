"""A self-contained HTML report: findings, plots, tables and the command of each run."""

import base64
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jinja2

from commbench.comparing.entries import entries_of
from commbench.core.grouping import group_by
from commbench.core.results import Result, Run
from commbench.core.variables import recordable
from commbench.core.version import __version__
from commbench.diagnosis.findings import Diagnosis
from commbench.diagnosis.pairs import PairSet
from commbench.jobs.record import Job
from commbench.render.plots.figures import pictures
from commbench.render.table_row import Columns, TableRow
from commbench.render.verdict import Verdict
from commbench.reports.diagnosis import conclusion, sections
from commbench.reports.figures import build_figures
from commbench.reports.job_changes import change_sentences, changed_figures
from commbench.reports.run_header import run_problems
from commbench.reports.sections import sections_of
from commbench.reports.views import View, view_of
from commbench.text.numbers import format_seconds, significant
from commbench.text.table import Column
from commbench.text.wording import counted, few, joined, printable

# With more runs than this, their tables are collapsed at first.
MAX_OPEN_RUNS = 3
# A cell's text, and the number that it sorts by, if any.
Cell = tuple[str, float | None]


@dataclass(frozen=True)
class HtmlTable:
    titles: Sequence[str]
    rows: Sequence[Sequence[Cell]]


def report_html(diagnosis: Diagnosis, note: Callable[[str], None]) -> str:
    runs = diagnosis.evidence.results
    views = list(map(view_of, runs))
    # Failed and wrong cases are among the findings, so the plots need not report them.
    drawn = pictures(lambda: build_figures(runs, lambda text: None), "svg", note)
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    source = resources.files("commbench.reports").joinpath("report.html").read_text("utf-8")
    return environment.from_string(source).render(
        version=__version__,
        labels=list(dict.fromkeys(run.label for run in runs if run.label)),
        conclusion=conclusion(diagnosis),
        has_faults=bool(diagnosis.faults),
        sections=list(sections(diagnosis)),
        measured=_measured(views),
        answers=list(_answers(views)),
        side_by_side=_side_by_side(runs),
        pictures=[(name, base64.b64encode(picture).decode()) for name, picture in drawn],
        pair_tables=[
            _pair_table(one)
            for one in diagnosis.evidence.sets
            if len(one.pairs) > 1 or one.pairs[0].between
        ],
        runs=list(map(_run_part, views)),
        are_open=len(runs) <= MAX_OPEN_RUNS,
        environment=_environment(runs),
    )


def _measured(views: Sequence[View]) -> str:
    runs, names = [view.run for view in views], few((one.name for one in views if one.name), 6)
    counts = sorted({run.world.world_size for run in runs})
    ranks = " to ".join(map(str, dict.fromkeys((counts[0], counts[-1]))))
    hosts = len({host for run in runs for host in run.hosts})
    where = joined(f"{ranks} ranks", hosts and counted(hosts, "host"))
    devices = few(rank.device_model for run in runs for rank in run.ranks[:1])
    return f"{counted(len(runs), 'run')} of {names}: {joined(where, devices)}."


def _answers(views: Sequence[View]) -> Iterator[tuple[str, list[Verdict]]]:
    for view in views:
        if (len(views) <= MAX_OPEN_RUNS or not view.run.is_imported) and (found := view.answers()):
            yield joined(view.name, view.run.label), found


def _side_by_side(runs: Sequence[Result]) -> tuple[str, HtmlTable] | None:
    """Of a report with two profiles, the earlier first."""
    jobs = (one for one in sorted(runs, key=lambda one: one.order) if isinstance(one, Job))
    sides = list(group_by(jobs, lambda job: job.series or job).values())
    if len(sides) != 2 or sides[0][0].step_kind != sides[1][0].step_kind:
        return None
    figures = changed_figures(*map(entries_of, sides))
    titles = ["per step", *(side[-1].label or side[-1].name for side in sides)]
    rows = [[(text, None) for text in vars(one).values()] for one in figures]
    return " ".join(change_sentences(sides[0][-1], sides[1][-1])), HtmlTable(titles, rows)


def _table(rows: Sequence[dict[str, Cell | str | None]]) -> HtmlTable:
    """Without the columns that no row fills."""
    titles = [title for title in rows[0] if any(row.get(title) for row in rows)] if rows else []
    cells = ([row.get(title) or "" for title in titles] for row in rows)
    return HtmlTable(
        titles, [[(c, None) if isinstance(c, str) else c for c in row] for row in cells]
    )


def _number(value: float | None, show: Callable[[Any], str]) -> Cell | None:
    return None if value is None else (show(value), value)


def _pair_table(found: PairSet) -> tuple[str, HtmlTable]:
    rows: list[dict[str, Cell | str | None]] = [
        {
            "one end": pair.ends[0].name,
            "the other": pair.ends[1].name,
            "busbw GB/s": _number(pair.busbw_gb_s, significant),
            "latency": _number(pair.latency_s, format_seconds),
            "problem": "failed" if pair.failure else "slow" if pair in found.shortfalls else None,
            "log": pair.run.log,
        }
        for pair in sorted(found.pairs, key=lambda one: (not one.failure, one.busbw_gb_s or 0))
    ]
    first = found.first
    return f"{first.case.benchmark} on the {first.case.link_name}, {len(rows)} pairs", _table(rows)


def _run_part(view: View) -> dict[str, Any]:
    run, (title, *header) = view.run, view.header()
    launcher = run.world.launcher if isinstance(run, Run) else None
    return {
        "title": title,
        "subject": ", ".join(dict.fromkeys(row.settings["benchmark"] for row in view.rows())),
        "header": header,
        "troubles": run_problems(run) if isinstance(run, Run) else [],
        "sections": [
            (one.heading, [_section_table(columns, one.rows) for columns in one.tables])
            for one in sections_of(view)
        ],
        "footnotes": view.notes(verbose=True),
        "command": run.command,
        "launcher": "its tool's launcher" if run.is_imported else launcher,
        "ranks": len(run.ranks),
    }


def _section_table(columns: Columns, rows: Sequence[TableRow]) -> HtmlTable:
    def cell(column: Column[Any], row: TableRow) -> Cell:
        value = column.value(row)
        return column.cell(row).strip(), value if type(value) in (int, float) else None

    titles = [column.title or "ranking" for column in columns]
    return HtmlTable(titles, [[cell(column, row) for column in columns] for row in rows])


def _environment(runs: Sequence[Result]) -> HtmlTable:
    """A row for each host, with every value that it had in any run."""
    by_host: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for rank in (rank for run in runs for rank in run.ranks):
        of_host = by_host[rank.host or "unnamed"]
        of_host["device"][rank.device_model] = of_host["interface"][rank.interface or ""] = None
        of_host["versions"] |= dict.fromkeys(map(" ".join, rank.versions.items()))
        of_host["variables"] |= dict.fromkeys(map("=".join, recordable(rank.environment).items()))
    return _table(
        [
            {"host": host, **{key: ", ".join(filter(None, texts)) for key, texts in found.items()}}
            for host, found in sorted(by_host.items())
        ]
    )
