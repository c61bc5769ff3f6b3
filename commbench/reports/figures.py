"""Decides which figures a set of results gives."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from matplotlib.figure import Figure

from commbench.core.case import case_types
from commbench.core.discovery import modules_of
from commbench.core.results import Result, runs_among
from commbench.jobs.plots import job_panels
from commbench.jobs.record import Job
from commbench.jobs.timeline import MEDIAN
from commbench.render.plots.curves import latest_of_identical, sweep_curves
from commbench.render.plots.figures import Note, Panel, figure_of
from commbench.reports.cause_plot import cause_panels
from commbench.reports.pair_plots import pair_panels
from commbench.reports.run_header import run_problems


def build_figures(
    results: Sequence[Result], note: Note, step: str = MEDIAN
) -> Iterator[tuple[str, Figure]]:
    for run in (runs := runs_among(results)):
        for problem in run_problems(run):
            note(f"{problem} Only its good cases are drawn.")
    modules = dict.fromkeys(m for one in case_types().values() for m in modules_of(one, "plots"))
    panels, rest = pair_panels(runs)
    for job in (one for one in results if isinstance(one, Job)):
        panels += [*cause_panels(job), *job_panels(job, step)]
    # A module can also draw whole runs in its own way, and so take them out of the curves.
    for module in (one for one in modules if hasattr(one, "run_panels")):
        own, rest = module.run_panels(rest)
        panels += own
    curves = sweep_curves(latest_of_identical(rest, note))
    for module in (one for one in modules if hasattr(one, "panels") and rest):
        panels += module.panels(curves, note)
    figures: dict[str, dict[Hashable, list[Panel]]] = defaultdict(lambda: defaultdict(list))
    for panel in sorted(panels, key=lambda panel: panel.position):
        figures[panel.figure][panel.page].append(panel)
    for name, pages in figures.items():
        for number, page in enumerate(pages.values(), start=1):
            yield f"{name}-{number}" if number > 1 else name, figure_of(page)
