"""Has the ranks carry out a task, and finds the cause when one fails or hangs."""

from __future__ import annotations

import time
from collections.abc import Callable

from commbench.core.errors import RunError, UsageError
from commbench.core.models import ModelProfile
from commbench.core.plan import Inspection, Plan
from commbench.launch.blame import failure, hang
from commbench.launch.events import Crashed, Done, Inspected, Progress, Report, Standing, Trouble
from commbench.launch.orders import Ask, Assign
from commbench.launch.site import Heard, Site

# One trouble brings others. Waiting a moment shows which is the cause.
AFTERMATH_S = 0.2
# Ranks that merely lost a peer say nothing of the cause, so word of it gets longer to come.
CAUSE_WAIT_S = 2.0
ANSWER_WAIT_S = 1.0


def carry_out(site: Site, task: Plan | Inspection, report: Callable[[Report | None], None]) -> None:
    """Passes on the ranks' reports, and None about once a second between them."""
    watch = _Watch(site, task, report)
    site.send(watch.ranks, Assign(task))
    watch.until_done()


def inspect_model(site: Site, inspection: Inspection, env: dict[str, str]) -> ModelProfile:
    """One process does it, so an error in the model shows once, and before any rank starts."""
    reports: list[Report | None] = []
    try:
        site.restart(inspection.world, env, inspection.sampling.timeout_s)
        carry_out(site, inspection, reports.append)
    except RunError as error:
        # Under a launcher, another rank can die meanwhile, through no fault of the model.
        if set(error.failure.ranks) - {0}:
            raise
        raise UsageError(str(error), error.details) from None
    finally:
        site.dismiss()
    return next(report.model for report in reports if isinstance(report, Inspected))


class _Watch:
    def __init__(
        self, site: Site, task: Plan | Inspection, report: Callable[[Report | None], None]
    ) -> None:
        self.ranks = range(task.world.world_size)
        self._site, self._task, self._report = site, task, report
        self._phase = "starting"
        self._moved_at = time.monotonic()
        self._done: set[int] = set()
        self._troubles: dict[int, Trouble] = {}
        self._standings: dict[int, Standing] = {}

    def until_done(self) -> None:
        timeout_s = self._task.sampling.timeout_s
        while len(self._done) < len(self.ranks) and not self._troubles:
            left_s = self._moved_at + timeout_s - time.monotonic()
            if self._take(self._site.receive(left_s)) or left_s > 0:
                continue
            self._site.send(self.ranks, Ask())
            self._listen(ANSWER_WAIT_S, until=lambda: len(self._standings) == len(self.ranks))
            if not self._troubles:
                standings = [self._standings.get(rank) for rank in self.ranks]
                hint = self._task.cases[0].hang_hint if isinstance(self._task, Plan) else ""
                raise hang(standings, self._name, self._site.hosts, self._phase, timeout_s, hint)
        if self._troubles:
            self._listen(AFTERMATH_S, until=lambda: False)
            self._listen(CAUSE_WAIT_S, until=self._knows_cause)
            raise failure(self._troubles, self._name, self._site.hosts, self._phase)

    def _listen(self, seconds: float, until: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds
        while not until() and (left_s := deadline - time.monotonic()) > 0:
            self._take(self._site.receive(left_s))

    def _take(self, heard: list[Heard]) -> bool:
        """Whether the task moved on."""
        before = self._moved_at
        for rank, event in heard:
            if isinstance(event, Trouble):
                if _is_symptom(self._troubles.get(rank)):
                    self._troubles[rank] = event
            elif isinstance(event, Standing):
                self._standings[rank] = event
            else:
                if isinstance(event, Done):
                    self._done.add(rank)
                if isinstance(event, Progress):
                    self._phase = event.phase
                self._report(event if isinstance(event, Report) else None)
                self._moved_at = time.monotonic()
        if not heard:
            self._report(None)
        return self._moved_at != before

    def _knows_cause(self) -> bool:
        return not all(map(_is_symptom, self._troubles.values()))

    def _name(self, rank: int) -> str:
        if isinstance(self._task, Inspection) and rank == 0:
            return f"--model {self._task.name}"
        return self._site.rank_name(rank)


def _is_symptom(trouble: Trouble | None) -> bool:
    return trouble is None or (isinstance(trouble, Crashed) and trouble.cause == "lost-peer")
