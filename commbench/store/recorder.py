"""Saves a run's results as they arrive."""

import contextlib
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from commbench.core.errors import Failure, RunError
from commbench.core.plan import Plan
from commbench.core.results import (
    CaseResult,
    Run,
    new_id,
    redacted_result,
    redacted_run,
    superseded,
)
from commbench.core.settings import settings_of
from commbench.core.variables import recordable
from commbench.launch.events import Finished, Joined, Report, Started
from commbench.store.journal import append_results, start_journal

JOURNAL_GROWTH = 1.25


class Recorder:
    def __init__(self, plan: Plan, folder: Path) -> None:
        self._plan = plan
        self._started_at = datetime.now(UTC)
        self._run_id = new_id(self._started_at)
        self._journal = folder / f"{plan.benchmark}-{self._run_id}.journal"
        # What the cases that are running now become if the run fails.
        self._unfinished: list[CaseResult] = []
        self._saved_rounds: dict[tuple[int, int], int] = {}
        # None until the ranks have joined.
        self.run: Run | None = None

    def record(self, event: Report | None, launch: int) -> None:
        try:
            if isinstance(event, Joined) and self.run is None:
                start_journal(redacted_run(run := self._new_run(event)), self._journal)
                self.run = run
            elif isinstance(event, Started):
                self._unfinished = [
                    CaseResult(case, event.group, "failed", launch=launch) for case in event.cases
                ]
            elif isinstance(event, Finished) and self.run:
                results = [replace(one, launch=launch) for one in event.results]
                self.run = replace(self.run, results=superseded([*self.run.results, *results]))
                if not results[0].partial:
                    self._unfinished = []
                if self._is_worth_saving(results[0]):
                    append_results(map(redacted_result, results), self._journal)
        except OSError as error:
            if self.run is None:
                # Half of a first line would look like a damaged result.
                with contextlib.suppress(OSError):
                    self._journal.unlink()
            raise RunError(f"Cannot write {self._journal}: {error.strerror}.") from None

    def _is_worth_saving(self, result: CaseResult) -> bool:
        """Each partial result repeats the earlier rounds, so the journal gets only a few."""
        if not result.partial:
            return True
        key, rounds = (result.launch, result.group), result.samples["time_s"].shape[1]
        if has_grown := rounds >= JOURNAL_GROWTH * self._saved_rounds.get(key, 0):
            self._saved_rounds[key] = rounds
        return bool(has_grown)

    def _new_run(self, joined: Joined) -> Run:
        plan = self._plan
        shared = {name: getattr(plan, name) for name in settings_of(Run).keys() & settings_of(Plan)}
        shared["env"] = recordable(plan.env)
        count = len(plan.cases)
        return Run(
            run_id=self._run_id,
            started_at=self._started_at,
            planned_cases=count,
            ranks=joined.ranks,
            **shared,
        )

    def finish(self, cause: BaseException | None, elapsed_s: float) -> Run | None:
        """Replaces the journal with the result file. A run with no case leaves nothing."""
        if self.run is None:
            return None
        # Imported late, so that it does not compete with the ranks for the cores.
        from commbench.store.parquet import write_run

        reason = str(cause or "") or None
        run = replace(self.run, outcome_reason=reason, elapsed_s=elapsed_s)
        run = replace(run, outcome="interrupted" if cause else "complete")
        if isinstance(cause, Exception):
            failure = cause.failure if isinstance(cause, RunError) else Failure()
            failed = (replace(one, reason=reason, failure=failure) for one in self._unfinished)
            results = superseded([*run.results, *failed])
            run = replace(run, outcome="failed", outcome_failure=failure, results=results)
        path = self._journal.with_suffix(".parquet") if run.results else None
        run = redacted_run(replace(run, path=path))
        try:
            if path:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_run(run, path)
        except OSError as error:
            raise RunError(
                f"Cannot write {path}: {error.strerror}. The cases saved so far are in "
                f"{self._journal}, which reads like a result.",
                reason or "",
                self._journal,
            ) from None
        self._journal.unlink(missing_ok=True)
        return run
