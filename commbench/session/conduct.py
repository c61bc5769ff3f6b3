"""One call of a measuring command from start to end: plan, resume, measure, save."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, TextIO

from commbench.core.errors import RunError
from commbench.core.machine import user_path
from commbench.core.plan import Plan
from commbench.core.text import counted, note, printable
from commbench.planning.requests import Request
from commbench.session.venue import Venue, open_venue
from commbench.store.output import prepare_folder

if TYPE_CHECKING:
    from commbench.core.results import Run


@dataclass(frozen=True)
class Job:
    requests: Sequence[Request]
    out: str | os.PathLike[str]
    launcher: str | None = None
    suite: str | None = None
    resume: bool = False


def dry_run(job: Job) -> list[Plan] | None:
    """What `conduct` would measure. None on a launcher's ranks other than 0."""
    with open_venue(job.requests, job.launcher, verbose=False) as venue:
        return _plans(job, venue, lambda name: None)[0] if venue else None


def conduct(job: Job, tables: TextIO | None, verbose: bool) -> list[Run] | None:
    """The runs, with those that a resumed suite had finished. None on ranks other than 0."""

    def before_building(name: str) -> None:
        prepare_folder(job.out)
        if tables:
            print(f"Building {printable(name)} to learn its size", file=sys.stderr, flush=True)

    with open_venue(job.requests, job.launcher, verbose) as venue:
        if venue is None:
            return None
        plans, earlier = _plans(job, venue, before_building)
        folder = prepare_folder(job.out)

        from commbench.session.running import execute

        try:
            return [*earlier, *execute(plans, venue.site, folder, tables)]
        except (RunError, KeyboardInterrupt) as error:
            if isinstance(error, RunError):
                error.earlier[:0] = earlier
            if job.suite and tables:
                note("The same command with --resume finishes this suite.")
            raise


def _plans(
    job: Job, venue: Venue, before_building: Callable[[str], None]
) -> tuple[list[Plan], list[Run]]:
    plans = venue.plans(job.requests, before_building)
    if job.suite is None:
        return plans, []

    from commbench.core.results import new_id
    from commbench.planning.resuming import finished_part, latest_pass, what_is_left
    from commbench.store.folders import own_runs

    folder = user_path(job.out)
    if job.resume:
        venue.site.turn_to_files()
    stored = own_runs(folder, note) if job.resume and os.path.isdir(folder) else []  # noqa: PTH112
    earlier = latest_pass(stored, job.suite)
    suite_id = earlier[-1].suite_id if earlier else new_id(datetime.now(UTC))
    left = what_is_left(plans, earlier)
    if earlier:
        total, to_do = (sum(len(plan.cases) for plan in some) for some in (plans, left))
        note(
            f"Resuming {job.suite} of {earlier[0].started_at:%Y-%m-%d %H:%M} UTC: "
            f"{total - to_do} of {counted(total, 'case')} finished with these settings, "
            f"{to_do or 'none'} left."
        )
    elif job.resume:
        note(f"{folder} has nothing of {job.suite} to resume, so it starts from the beginning.")
    marked = [replace(plan, suite=job.suite, suite_id=suite_id) for plan in left]
    return marked, finished_part(plans, earlier)
