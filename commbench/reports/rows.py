"""Results and comparisons as the rows of `--format json`. Every row has every key."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

from commbench.analysis.summary import case_metrics
from commbench.comparing.comparison import Comparison
from commbench.comparing.entries import Entry, JobEntry
from commbench.core.case import case_settings
from commbench.core.metric import Metric, metrics_of
from commbench.core.results import Result
from commbench.core.settings import settings_of
from commbench.core.world import World
from commbench.jobs.hangs.rows import StateRow
from commbench.jobs.rows import JobRow
from commbench.reports.job_changes import ROLE_FIGURES
from commbench.reports.views import view_of


def _all_metrics() -> dict[str, Metric]:
    of_jobs = (
        item for row in [*JobRow.__subclasses__(), StateRow] for item in metrics_of(row).items()
    )
    return case_metrics() | {key: one for key, one in of_jobs if key not in case_metrics()}


@cache
def summary_keys() -> dict[str, None]:
    """In order."""
    named = ("benchmark", "run_id", "label", "source")
    return dict.fromkeys([*named, *settings_of(World), *case_settings(), *_all_metrics()])


def summary_rows(results: Iterable[Result]) -> list[dict[str, Any]]:
    return [summary_keys() | row.values() for one in results for row in view_of(one).rows()]


def _naming_keys() -> list[str]:
    """The keys that say which case a row is of."""
    declared = settings_of(World) | case_settings()
    keys = {name for name, setting in declared.items() if setting.compared}
    keys |= {name for name, metric in _all_metrics().items() if metric.names_case}
    keys |= {"size_bytes", "chunking", "chunk_bytes", "group_index"}
    return [key for key in summary_keys() if key in keys]


def _over_launches(entry: Entry) -> dict[str, Any]:
    if not isinstance(entry, JobEntry):
        return {}
    keys = (key for key in ("time_s", *ROLE_FIGURES) if key in metrics_of(type(entry.row)))
    return {key: entry.figure(key) for key in keys} | {"launches": len(entry.rows)}


def comparison_rows(
    comparisons: Sequence[Comparison], overall: Mapping[str, object]
) -> list[dict[str, Any]]:
    """The keys of `compare --format json`. Settings are the new side's; see `base_settings`."""
    rows, keys = [], _naming_keys()
    for one in comparisons:
        base, new = (summary_keys() | side.row.values() for side in (one.base, one.new))
        row = {key: new[key] for key in keys}
        row["base_settings"] = {key: base[key] for key in row if base[key] != new[key]} or None
        base, new = base | _over_launches(one.base), new | _over_launches(one.new)
        for key in ("run_id", "status", "launches", "time_s", "busy_share", *ROLE_FIGURES):
            row |= {f"base_{key}": base[key], f"new_{key}": new[key]}
        ratio = one.ratio
        rows.append(
            row
            | {
                "ratio": ratio and ratio.value,
                "ratio_lo": ratio and ratio.lo,
                "ratio_hi": ratio and ratio.hi,
                "verdict": one.verdict,
                "regression": one.is_regression,
                "spread_assumed": one.spread_assumed,
                "launches_needed": one.launches_needed,
                **overall,
            }
        )
    return rows
