"""What changed between two profiles of a job: its step, and its communication by role."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from commbench.comparing.entries import Entry, JobEntry
from commbench.core.metric import metrics_of
from commbench.jobs.matching import instances
from commbench.jobs.rank_rows import RankRow
from commbench.jobs.record import Job
from commbench.jobs.role_rows import RoleRow, role_name
from commbench.jobs.roles import call_roles
from commbench.text.numbers import format_bytes, format_seconds
from commbench.text.table import ABSENT, Column

STEP_FIGURES = ("time_s", "compute_s", "bubble_s", "idle_s")
ROLE_FIGURES = ("calls_per_step", "bytes_per_step", "transfer_s", "wait_s")
# A count or a size that changed by less than this fraction is not worth a sentence.
NOTABLE_CHANGE = 0.02
_PLURALS = {
    "allreduce": "all-reduces",
    "allgather": "all-gathers",
    "alltoall": "all-to-alls",
    "sendrecv": "sends and receives",
    "unknown": "unknown calls",
}


@dataclass(frozen=True)
class ChangedFigure:
    name: str
    base: str
    new: str


COLUMNS: list[Column[ChangedFigure]] = [
    Column("per step", 24, lambda one: one.name, left=True),
    Column("base", 10, lambda one: one.base),
    Column("new", 10, lambda one: one.new),
]


def changed_figures(base: Sequence[Entry], new: Sequence[Entry]) -> list[ChangedFigure]:
    """Each side has the entries of one job."""
    sides = [[one for one in side if isinstance(one, JobEntry)] for side in (base, new)]
    ranks = [[one for one in side if isinstance(one.row, RankRow)] for side in sides]
    found = []
    for key in STEP_FIGURES:
        means_s = [fmean(one.figure(key) or 0 for one in side) for side in ranks]
        if any(means_s):
            found.append(
                ChangedFigure(metrics_of(RankRow)[key].title, *map(format_seconds, means_s))
            )
    roles = [
        {one.row.variant: one for one in side if isinstance(one.row, RoleRow)} for side in sides
    ]
    for name in roles[0] | roles[1]:
        for key in ROLE_FIGURES:
            metric = metrics_of(RoleRow)[key]
            values = (side[name].figure(key) if name in side else 0 for side in roles)
            cells = (ABSENT if value is None else metric.show(value) for value in values)
            found.append(ChangedFigure(f"{name} {metric.title}", *cells))
    return found


def change_sentences(base: Job, new: Job) -> Iterator[str]:
    """Counts and sizes do not vary from run to run, so they need no statistics."""
    if base.totals or new.totals:
        return
    (old_calls, old_bytes), (calls, sizes) = _traffic(base), _traffic(new)
    for key in {**old_calls, **calls}:
        if count := _change(old_calls[key], calls[key], lambda n: f"{round(n, 1):g}"):
            yield f"{key} {count} per step."
        elif (
            old_bytes[key]
            and sizes[key]
            and (size := _change(old_bytes[key], sizes[key], format_bytes))
        ):
            yield f"{key} {size} per step."


def _traffic(job: Job) -> tuple[dict[str, float], dict[str, float]]:
    calls: Any = Counter()
    sizes: Any = Counter()
    for one in instances(job):
        role, operation = call_roles(job)[one.first], one.first.operation
        name = _PLURALS.get(operation, f"{operation}s")
        name = f"{role_name(role)} {name}" if role else f"Other {name}"
        share = len(one.calls) / len(job.records) / job.steps
        calls[name] += share
        sizes[name] += share * (one.size_bytes or 0)
    return calls, sizes


def _change(before: float, after: float, show: Callable[[float], str]) -> str | None:
    if abs(after - before) <= NOTABLE_CHANGE * max(before, after):
        return None
    return f"{'fell' if after < before else 'rose'} from {show(before)} to {show(after)}"
