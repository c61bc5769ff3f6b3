"""Runs a task on the ranks, and finds the cause if one fails or hangs."""

import time
from collections.abc import Callable

from commbench.core.errors import RunError, UsageError
from commbench.core.models import BUILD_EXAMPLE, ModelProfile, is_own_code
from commbench.core.plan import Inspection, Plan
from commbench.launch.commands import Assign, GetStatus
from commbench.launch.events import Crashed, Done, Fault, Inspected, Progress, RankStatus, Report
from commbench.launch.failures import failure, hang
from commbench.launch.pool import RankEvent, WorkerPool

# One fault causes others. Waiting briefly collects them, so that the cause can be named.
SETTLE_S = 0.2
# How much longer to wait for the cause if the ranks have only reported lost connections.
CAUSE_WAIT_S = 2.0
ANSWER_WAIT_S = 1.0


def run_task(
    pool: WorkerPool, task: Plan | Inspection, report: Callable[[Report | None], None]
) -> None:
    """Calls `report` with each of the ranks' reports, and with None about once per second."""
    watch = Watchdog(pool, task, report)
    pool.send(watch.ranks, Assign(task))
    watch.until_done()


class Inspector:
    """Uses a single process, so that an error in a model is shown once, before ranks start."""

    def __init__(self, pool: WorkerPool, reuses: bool) -> None:
        self._pool, self._reuses = pool, reuses
        # What its idle process was started with.
        self._kept: object = None

    def profile(self, inspection: Inspection, env: dict[str, str]) -> ModelProfile:
        reports: list[Report | None] = []
        setup = inspection.world, env, inspection.sampling.timeout_s
        kept, self._kept = self._kept, None
        try:
            if kept != setup:
                self._pool.restart(*setup)
            run_task(self._pool, inspection, reports.append)
            # Importing torch takes most of the time. A user's code may have changed anything.
            self._kept = setup if self._reuses and not is_own_code(inspection.name) else None
        except RunError as error:
            # Under a launcher, another rank can die meanwhile for an unrelated reason.
            if set(error.failure.ranks) - {0}:
                raise
            example = BUILD_EXAMPLE if is_own_code(inspection.name) else ""
            raise UsageError(str(error), error.details or example) from None
        finally:
            if self._kept is None:
                self._pool.stop_workers()
        return next(report.model for report in reports if isinstance(report, Inspected))

    def close(self) -> None:
        if self._kept:
            self._pool.stop_workers()


class Watchdog:
    def __init__(
        self, pool: WorkerPool, task: Plan | Inspection, report: Callable[[Report | None], None]
    ) -> None:
        self.ranks = range(task.world.world_size)
        self._pool, self._task, self._report = pool, task, report
        self._phase = "starting"
        self._progress_at = time.monotonic()
        self._done: set[int] = set()
        self._faults: dict[int, Fault] = {}
        self._statuses: dict[int, RankStatus] = {}

    def until_done(self) -> None:
        timeout_s = self._task.sampling.timeout_s
        while len(self._done) < len(self.ranks) and not self._faults:
            left_s = self._progress_at + timeout_s - time.monotonic()
            if self._handle(self._pool.receive(left_s)) or left_s > 0:
                continue
            self._pool.send(self.ranks, GetStatus())
            self._listen(ANSWER_WAIT_S, until=lambda: len(self._statuses) == len(self.ranks))
            if not self._faults:
                statuses = [self._statuses.get(rank) for rank in self.ranks]
                hint = self._task.cases[0].hang_hint if isinstance(self._task, Plan) else ""
                raise hang(statuses, self._name, self._pool.hosts, self._phase, timeout_s, hint)
        if self._faults:
            self._listen(SETTLE_S, until=lambda: False)
            self._listen(CAUSE_WAIT_S, until=self._knows_cause)
            raise failure(self._faults, self._name, self._pool.hosts, self._phase)

    def _listen(self, seconds: float, until: Callable[[], bool]) -> None:
        deadline = time.monotonic() + seconds
        while not until() and (left_s := deadline - time.monotonic()) > 0:
            self._handle(self._pool.receive(left_s))

    def _handle(self, events: list[RankEvent]) -> bool:
        """Returns whether the task made progress."""
        before = self._progress_at
        for rank, event in events:
            if isinstance(event, Fault):
                if _is_symptom(self._faults.get(rank)):
                    self._faults[rank] = event
            elif isinstance(event, RankStatus):
                self._statuses[rank] = event
            else:
                if isinstance(event, Done):
                    self._done.add(rank)
                if isinstance(event, Progress):
                    self._phase = event.phase
                self._report(event if isinstance(event, Report) else None)
                self._progress_at = time.monotonic()
        if not events:
            self._report(None)
        return self._progress_at != before

    def _knows_cause(self) -> bool:
        return not all(map(_is_symptom, self._faults.values()))

    def _name(self, rank: int) -> str:
        if isinstance(self._task, Inspection) and rank == 0:
            return f"--model {self._task.name}"
        return self._pool.rank_name(rank)


def _is_symptom(fault: Fault | None) -> bool:
    return fault is None or (isinstance(fault, Crashed) and fault.cause == "lost-peer")
