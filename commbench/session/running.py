"""Carries out plans, and hands what the ranks report to the store and the screen."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TextIO

from commbench.core.errors import RunError
from commbench.core.plan import Plan
from commbench.core.results import CaseResult, Outcome, Run, new_id
from commbench.core.variables import recordable
from commbench.launch.events import Finished, Joined, Report, Started
from commbench.launch.site import Site
from commbench.launch.watch import carry_out
from commbench.planning.reuse import batches
from commbench.render.live import LiveReport
from commbench.store.recorder import Recorder


def execute(plans: Sequence[Plan], site: Site, folder: Path, tables: TextIO | None) -> list[Run]:
    """Shows each run on `tables` unless that is None. Finished cases are always saved."""
    runs: list[Run] = []
    noted: set[str] = set()
    try:
        for batch in batches(plans):
            for plan in batch:
                fresh = replace(plan, notes=tuple(n for n in plan.notes if n not in noted))
                noted.update(plan.notes)
                report = LiveReport(fresh, tables, len(runs), len(plans)) if tables else None
                runs.append(_Session(plan, folder, report).run(site, reuse=plan is not batch[0]))
    except RunError as error:
        error.earlier = runs
        raise
    finally:
        site.dismiss()
    return runs


class _Session:
    def __init__(self, plan: Plan, folder: Path, report: LiveReport | None) -> None:
        self._plan = plan
        self._folder = folder
        self._report = report
        self._started_at = datetime.now(UTC)
        self._launch = 0
        self._recorder: Recorder | None = None
        self._under_way: Started | None = None

    def run(self, site: Site, reuse: bool) -> Run:
        plan = self._plan
        try:
            for launch in range(plan.sampling.launches):
                self._launch = launch
                if launch or not reuse:
                    site.restart(plan.world, plan.env, plan.sampling.timeout_s)
                carry_out(site, plan, self._handle)
        except (KeyboardInterrupt, Exception) as error:
            # Saving takes a while, and the ranks must not wait for it.
            site.dismiss()
            outcome: Outcome = "failed" if isinstance(error, Exception) else "interrupted"
            run = self._end(outcome, str(error) or None)
            if isinstance(error, RunError) and run is not None:
                error.path = run.path
            raise
        site.turn_to_files()
        run = self._end("complete")
        assert run is not None
        return run

    def _handle(self, event: Report | None) -> None:
        if isinstance(event, Joined) and self._recorder is None:
            self._recorder = Recorder(self._new_run(event), self._folder, self._plan.benchmark)
        elif isinstance(event, Started):
            self._under_way = event
        elif isinstance(event, Finished) and self._recorder:
            self._under_way = None
            self._recorder.add([replace(one, launch=self._launch) for one in event.results])
        if self._report:
            self._report.show(event, self._recorder.run if self._recorder else None, self._launch)

    def _end(self, outcome: Outcome, reason: str | None = None) -> Run | None:
        failed = []
        if outcome == "failed" and (started := self._under_way):
            failed = [
                CaseResult(case, started.group, "failed", reason, launch=self._launch)
                for case in started.cases
            ]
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
            run_id=new_id(self._started_at),
            started_at=self._started_at,
            label=plan.label,
            command=plan.command,
            world=plan.world,
            sampling=plan.sampling,
            planned_cases=len(plan.cases),
            ranks=joined.ranks,
            env=recordable(plan.env),
            expect_bit_s=plan.expect_bit_s,
            suite=plan.suite,
            suite_id=plan.suite_id,
        )
