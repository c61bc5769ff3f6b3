"""Carries out a measuring command: plan, resume, start the ranks, measure and save.

Some imports are inside functions, so that a bad option is reported before NumPy loads.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, TextIO, cast

from commbench.core.backends import MPI
from commbench.core.errors import NotApplicableError, RunError, UsageError
from commbench.core.files import prepare_folder, user_path
from commbench.core.models import ModelProfile
from commbench.core.plan import Inspection, Plan
from commbench.core.variables import check_suite_variables
from commbench.host.machine import probe_machine
from commbench.host.topology import differences
from commbench.launch.agreement import check_agreement
from commbench.launch.launcher import find_launcher
from commbench.planning.planner import make_plan
from commbench.planning.requests import Request, errors_at
from commbench.planning.reuse import batches
from commbench.text.wording import counted, note, printable

if TYPE_CHECKING:
    from commbench.core.results import Run
    from commbench.launch.events import Report
    from commbench.launch.leader import LeaderPool
    from commbench.launch.pool import WorkerPool
    from commbench.launch.watchdog import Inspector
    from commbench.planning.suites import Suite
    from commbench.reports.live import LiveReport

# What --time leaves for starting Python, and for saving and printing the results.
SAVING_S = 1.0
MAX_JOB_CASES = 20_000


@dataclass(frozen=True)
class Invocation:
    requests: Sequence[Request]
    out: str | os.PathLike[str]
    launcher: str | None = None
    suite: Suite | None = None
    resume: bool = False


def dry_run(job: Invocation) -> list[Plan] | None:
    """What `run_job` would measure. None on a launcher's ranks other than 0."""
    with _open_runner(job, verbose=False) as runner:
        return runner.plan(lambda name: None)[0] if runner else None


def run_job(job: Invocation, tables: TextIO | None, verbose: bool) -> list[Run] | None:
    """The runs, including those that a resumed suite had finished. None on ranks other than 0."""

    def before_building(name: str) -> None:
        prepare_folder(job.out)
        if tables:
            print(f"Building {printable(name)} to find its size", file=sys.stderr, flush=True)

    with _open_runner(job, verbose) as runner:
        if runner is None:
            return None
        plans, runs = runner.plan(before_building)
        try:
            runs.extend(runner.run(plans, prepare_folder(job.out), tables))
        except (RunError, KeyboardInterrupt) as error:
            if isinstance(error, RunError):
                error.earlier = runs
            if job.suite and tables:
                note("The same command with --resume finishes this suite.")
            raise
        if tables and job.suite:
            from commbench.reports.run_tables import overview_lines

            tables.writelines(f"{line}\n" for line in overview_lines(runs))
        _check_links(runs)
        return runs


def _check_links(runs: Sequence[Run]) -> None:
    """A broken pair does not end its run, but the command fails on every rank."""
    if broken := [one for run in runs for one in run.results if one.broken_pair]:
        count = counted(len({one.broken_pair for one in broken}), "pair")
        message = f"{count} could not be measured. {broken[0].reason}."
        error = RunError(message, path=runs[-1].path, failure=broken[0].failure)
        error.earlier = list(runs[:-1])
        raise error


@contextmanager
def _open_runner(job: Invocation, verbose: bool) -> Iterator[_Runner | None]:
    """On a launcher's ranks other than 0, this does their whole part first and yields None."""
    launcher = find_launcher(job.launcher)
    with ExitStack() as stack:
        if launcher is None:
            yield _Runner(job, stack, None, verbose)
            return
        for request in job.requests:
            with errors_at(request.origin):
                launcher.check_ranks(request.options.get("ranks"))
                request.option("timeout")
        arguments = launcher, job.requests, job.requests[0].option("timeout"), verbose
        if launcher.rank > 0:
            from commbench.launch.follower import follow

            follow(*arguments)
            yield None
            return
        from commbench.launch.leader import lead

        leader = stack.enter_context(lead(*arguments))
        try:
            yield _Runner(job, stack, leader, verbose)
        except RunError as error:
            # Ranks that fail before joining never compare their versions, so do that here.
            clues = differences([member.versions for member in leader.topology.members])
            error.details = "\n".join([error.details, *clues]).strip()
            raise


@dataclass
class _Runner:
    job: Invocation
    stack: ExitStack
    leader: LeaderPool | None
    verbose: bool
    # When the current run began, including its planning.
    started_at: float = field(default_factory=time.monotonic)

    @cached_property
    def pool(self) -> WorkerPool:
        from commbench.launch.pool import WorkerPool, open_event_loop

        if self.leader:
            return self.leader
        loop = self.stack.enter_context(open_event_loop())
        return WorkerPool(loop, self.verbose, self.job.requests)

    @cached_property
    def inspector(self) -> Inspector:
        from commbench.launch.watchdog import Inspector

        return Inspector(self.pool, reuses=self.leader is None)

    def plan(self, before_building: Callable[[str], None]) -> tuple[list[Plan], list[Run]]:
        """The plans that are left to run, and the runs that a resumed suite has finished."""
        try:
            return self._plan(before_building)
        finally:
            if "inspector" in vars(self):
                self.inspector.close()

    def _plan(self, before_building: Callable[[str], None]) -> tuple[list[Plan], list[Run]]:
        job, machine = self.job, probe_machine()
        topology = self.leader.topology if self.leader else None

        @cache
        def inspect(inspection: Inspection, env: tuple[tuple[str, str], ...]) -> ModelProfile:
            before_building(inspection.name)
            return self.inspector.profile(inspection, dict(env))

        def plan(request: Request) -> Plan:
            env = tuple(request.env.items())
            with errors_at(request.origin):
                check_suite_variables(request.env, local=topology is None)
                return make_plan(request, machine, lambda task: inspect(task, env), topology)

        if self.leader:
            check_agreement(self.leader.requests, plan)
        plans, skipped, cases = [], [], 0
        for request in job.requests:
            try:
                plans.append(plan(request))
            except NotApplicableError as error:
                skipped.append(error)
                continue
            if (cases := cases + len(plans[-1].cases)) > MAX_JOB_CASES:
                raise UsageError(f"The runs have more than the limit of {MAX_JOB_CASES:,} cases.")
        if skipped and not (plans and job.suite):
            raise skipped[0]
        for reason in dict.fromkeys(map(str, skipped)):
            note(f"Skipped {reason}")
        of_mpi = [one for one in plans if one.world.backend == MPI and one.world.launcher]
        if sum(batch[0].sampling.launches for batch in batches(of_mpi)) > 1:
            raise UsageError(
                "MPI can start only once in a launcher's job. With --backend mpi, omit "
                "--launches, and give a suite's runs the same env, placement and timeout."
            )
        if job.suite is None:
            return plans, []
        from commbench.core.results import runs_among
        from commbench.loading import own_results
        from commbench.planning.resuming import resume

        folder, stored = user_path(job.out), None
        if job.resume:
            self.pool.extend_timeout()
            stored = runs_among(own_results(folder, note)) if os.path.isdir(folder) else []  # noqa: PTH112
        return resume(plans, job.suite, stored, folder)

    def run(self, plans: Sequence[Plan], folder: Path, tables: TextIO | None) -> Iterator[Run]:
        """Shows each run on `tables` unless that is None. Finished cases are always saved."""
        from commbench.reports.live import LiveReport

        noted: set[str] = set()
        self.pool.benchmarks = list(dict.fromkeys(plan.benchmark for plan in plans))
        ordered = [(plan, plan is not batch[0]) for batch in batches(plans) for plan in batch]
        try:
            for index, (plan, reuses_ranks) in enumerate(ordered):
                fresh = replace(plan, notes=tuple(n for n in plan.notes if n not in noted))
                noted.update(plan.notes)
                report = (
                    LiveReport(fresh, tables, self.verbose, index, len(plans)) if tables else None
                )
                yield self._run_plan(plan, reuses_ranks, folder, report)
                self.started_at = time.monotonic()
        finally:
            self.pool.stop_workers()

    def _with_time_left(self, plan: Plan, launch: int) -> Plan:
        if (limit_s := plan.sampling.time_limit_s) is None:
            return plan
        left_s = limit_s - SAVING_S - (time.monotonic() - self.started_at)
        return replace(plan, time_left_s=left_s / (plan.sampling.launches - launch))

    def _run_plan(
        self, plan: Plan, reuses_ranks: bool, folder: Path, report: LiveReport | None
    ) -> Run:
        from commbench.launch.watchdog import run_task
        from commbench.store.recorder import Recorder

        recorder = Recorder(plan, folder)

        def handle(launch: int, event: Report | None) -> None:
            recorder.record(event, launch)
            if report:
                report.show(event, recorder.run, launch)

        def finish(error: BaseException | None) -> Run | None:
            run = None
            try:
                return (run := recorder.finish(error, time.monotonic() - self.started_at))
            finally:
                if report:
                    report.end(run)

        try:
            for launch in range(plan.sampling.launches):
                if launch or not reuses_ranks:
                    self.pool.restart(
                        plan.world, plan.env, plan.sampling.timeout_s, plan.has_private_network
                    )
                run_task(self.pool, self._with_time_left(plan, launch), partial(handle, launch))
        except (KeyboardInterrupt, Exception) as error:
            has_lost_rank = isinstance(error, RunError) and error.failure.kind == "died"
            if has_lost_rank and self.leader and report and recorder.run:
                # The launcher may kill this process before it has saved. The journal survives that.
                report.show_error(cast("RunError", error))
            # Saving takes a while, and the ranks must not wait for it.
            self.pool.stop_workers()
            self.pool.extend_timeout()
            if (run := finish(error)) and isinstance(error, RunError):
                error.path = run.path
            raise
        self.pool.extend_timeout()
        return cast("Run", finish(None))
