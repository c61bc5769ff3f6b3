"""Carries out a plan: starts the ranks, and hands what they report to the store and the screen."""

from __future__ import annotations

import secrets
from datetime import UTC, datetime
from pathlib import Path
from typing import TextIO

from commbench.launch.local import run_local
from commbench.render.live import LiveReport
from commbench.spec.errors import RunError
from commbench.spec.events import Event, Finished, Joined, Started
from commbench.spec.plan import Plan
from commbench.spec.results import CaseResult, Outcome, Run
from commbench.store.recorder import Recorder


def execute(plan: Plan, folder: Path, tables: TextIO | None, verbose: bool) -> Run:
    """Run `plan`, showing it on `tables` unless that is None. Finished cases are always saved."""
    session = _Session(plan, folder, LiveReport(plan, tables) if tables else None)
    try:
        run_local(plan, session.handle, verbose)
    except KeyboardInterrupt:
        session.end("interrupted")
        raise
    except Exception as error:
        run = session.end("failed", str(error))
        if isinstance(error, RunError) and run is not None:
            error.path = run.path
        raise
    run = session.end("complete")
    if run is None:
        raise RunError("The ranks ended without reporting anything.")
    return run


class _Session:
    def __init__(self, plan: Plan, folder: Path, report: LiveReport | None) -> None:
        self._plan = plan
        self._folder = folder
        self._report = report
        self._started_at = datetime.now(UTC)
        self._recorder: Recorder | None = None
        self._under_way: Started | None = None

    def handle(self, event: Event | None) -> None:
        if isinstance(event, Joined):
            self._recorder = Recorder(self._new_run(event), self._folder, self._plan.benchmark)
        elif isinstance(event, Started):
            self._under_way = event
        elif isinstance(event, Finished) and self._recorder:
            self._under_way = None
            self._recorder.add(event.results)
        if self._report:
            self._report.show(event, self._recorder.run if self._recorder else None)

    def end(self, outcome: Outcome, reason: str | None = None) -> Run | None:
        failed = []
        if outcome == "failed" and (started := self._under_way):
            failed = [CaseResult(case, started.group, "failed", reason) for case in started.cases]
        run = None
        try:
            run = self._recorder.finish(outcome, reason, failed) if self._recorder else None
        finally:
            if self._report:
                self._report.end(run)
        return run

    def _new_run(self, joined: Joined) -> Run:
        plan = self._plan
        return Run(
            run_id=f"{self._started_at:%Y%m%d-%H%M%S}-{secrets.token_hex(3)}",
            started_at=self._started_at,
            label=plan.label,
            command=plan.command,
            world=plan.world,
            sampling=plan.sampling,
            planned_cases=len(plan.cases),
            ranks=joined.ranks,
        )
