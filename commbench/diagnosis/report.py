"""One HTML file that needs nothing else: findings, plots, tables and how to repeat each run."""

from __future__ import annotations

import base64
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata, resources
from typing import Any

import jinja2

from commbench.analysis.by_group import reported_sweeps
from commbench.analysis.summary import Summary, summarize_run
from commbench.benchmarks.pairs.analysis import PairSet
from commbench.core.plan import Case
from commbench.core.results import Run
from commbench.core.text import printable, rank_list
from commbench.core.units import format_bytes, format_seconds, significant
from commbench.diagnosis.faults import Diagnosis
from commbench.diagnosis.text import conclusion, sections
from commbench.render.columns import time_interval
from commbench.render.footnotes import row_footnotes
from commbench.render.plots.figures import build_figures, pictures
from commbench.render.verdict import Verdict, verdicts
from commbench.render.wording import (
    chunk_name,
    knob_names,
    placement_name,
    run_header,
    run_troubles,
)

# With more runs than this, each one's tables start folded.
MAX_OPEN_RUNS = 3
# A cell's text, and the number that it sorts by, if any.
Cell = tuple[str, float | None]


@dataclass(frozen=True)
class Table:
    titles: Sequence[str]
    rows: Sequence[Sequence[Cell]]


def report_html(diagnosis: Diagnosis, note: Callable[[str], None]) -> str:
    runs = diagnosis.runs
    # Troubles are among the findings, so the figures need not note them.
    drawn = pictures(lambda: build_figures(runs, lambda text: None), "svg", note)
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    source = resources.files("commbench.diagnosis").joinpath("report.html").read_text("utf-8")
    return environment.from_string(source).render(
        version=metadata.version("commbench"),
        labels=list(dict.fromkeys(run.label for run in runs if run.label)),
        conclusion=conclusion(diagnosis),
        has_faults=bool(diagnosis.faults),
        sections=list(sections(diagnosis)),
        recommendations=list(_recommendations(runs)),
        pictures=[(name, base64.b64encode(picture).decode()) for name, picture in drawn],
        pair_tables=[_pair_table(one) for one in diagnosis.sets if len(one.pairs) > 1],
        runs=list(map(_run_part, runs)),
        are_open=len(runs) <= MAX_OPEN_RUNS,
        environment=_environment(runs),
    )


def _recommendations(runs: Sequence[Run]) -> Iterator[tuple[str, list[Verdict]]]:
    for run in runs:
        if not run.is_imported and (found := verdicts(run)):
            case = run.results[0].case
            yield (
                ", ".join(
                    filter(
                        None,
                        (case.benchmark, case.model, case.compute and "beside compute", run.label),
                    )
                ),
                found,
            )


def _table(rows: Sequence[dict[str, Cell | str | None]]) -> Table:
    """Without the columns that no row fills."""
    titles = [title for title in rows[0] if any(row[title] for row in rows)] if rows else []
    cells = ([row[title] or "" for title in titles] for row in rows)
    return Table(titles, [[(c, None) if isinstance(c, str) else c for c in row] for row in cells])


def _number(value: float | None, show: Callable[[Any], str]) -> Cell | None:
    return None if value is None else (show(value), value)


def _pair_table(found: PairSet) -> tuple[str, Table]:
    rows: list[dict[str, Cell | str | None]] = [
        {
            "one end": pair.ends[0].name,
            "the other": pair.ends[1].name,
            "busbw GB/s": _number(pair.busbw_gb_s, significant),
            "latency": _number(pair.latency_s, format_seconds),
            "trouble": "failed" if pair.failure else "slow" * (pair in found.shortfalls),
            "log": pair.run.log,
        }
        for pair in sorted(found.pairs, key=lambda one: (not one.failure, one.busbw_gb_s or 0))
    ]
    first = found.first
    link = f"the emulated {first.link} link" if first.emulated else "the native link"
    return f"{first.benchmark} on {link}, {len(rows)} pairs", _table(rows)


def _run_part(run: Run) -> dict[str, Any]:
    cases = [result.case for sweep in reported_sweeps(run) for result in sweep]
    rows = list(zip(cases, summarize_run(run), strict=True))
    title, *header = run_header(run)
    return {
        "title": title,
        "subject": ", ".join(dict.fromkeys(case.benchmark for case in cases)),
        "header": header,
        "troubles": run_troubles(run),
        "table": _table([_case_cells(*pair) for pair in rows]),
        "footnotes": list(dict.fromkeys(text for pair in rows for text in row_footnotes(*pair))),
        "command": run.command,
        "launcher": "its tool's launcher" if run.is_imported else run.world.launcher,
        "ranks": len(run.ranks),
    }


def _case_cells(case: Case, row: Summary) -> dict[str, Cell | str | None]:
    algo = None if case.algo == "native" else case.algo
    settings = (case.model, case.dtype, case.op, algo, placement_name(case), *knob_names(case))
    is_swept = case.is_step or case.chunk_bytes
    overlap = _number(row.overlap, ("{:z.0%}" + "?" * bool(row.overlap_uncertain)).format)
    return {
        "benchmark": case.benchmark,
        "settings": ", ".join(filter(None, settings)),
        "ranks": rank_list(row.group_ranks) if row.group_ranks else None,
        "link": case.link + "*" * case.emulated,
        "size": _number(case.size_bytes or None, format_bytes),
        "chunk": (chunk_name(case), case.nominal_chunk_bytes) if is_swept else None,
        "time": _number(row.time_s, format_seconds),
        "95% CI": (row.time_lo_s and time_interval(row)) or None,
        "predicted": _number(row.predicted_s, format_seconds),
        "busbw GB/s": _number(row.busbw_gb_s, significant),
        "expected": _number(row.expect_share, "{:.1%}".format),
        "samples/s": _number(row.samples_per_s, significant),
        "exposed": _number(row.exposed_s, format_seconds),
        "overlap": overlap,
        "bubble": _number(row.bubble, "{:.2f}".format),
        "sent": _number(row.sent_bytes, format_bytes),
        "peak memory": _number(row.peak_memory_bytes, format_bytes),
        "standing": "best" if row.best else "tie" if row.ties_best else None,
        "trouble": None if row.status == "ok" else f"{row.status}: {row.reason}",
    }


def _environment(runs: Sequence[Run]) -> Table:
    """A row for each host, with every value that it had in any run."""
    by_host: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for rank in (rank for run in runs for rank in run.ranks):
        of_host = by_host[rank.host or "unnamed"]
        of_host["device"][rank.device_model] = of_host["interface"][rank.interface or ""] = None
        of_host["versions"] |= dict.fromkeys(map(" ".join, rank.versions.items()))
        of_host["variables"] |= dict.fromkeys(map("=".join, rank.environment.items()))
    return _table(
        [
            {"host": host, **{key: ", ".join(filter(None, texts)) for key, texts in found.items()}}
            for host, found in sorted(by_host.items())
        ]
    )
