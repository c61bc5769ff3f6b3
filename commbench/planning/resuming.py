"""Finds what an earlier pass through a suite has finished, and what is left."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from commbench.core.plan import TUNE, Case, Plan
from commbench.core.results import Run
from commbench.core.variables import recordable


def latest_pass(stored: Sequence[Run], suite: str) -> list[Run]:
    """`stored` is oldest first. A pass has one id, however often it was resumed."""
    runs = [run for run in stored if run.suite == suite]
    return [run for run in runs if run.suite_id == runs[-1].suite_id]


def what_is_left(plans: Sequence[Plan], earlier: Sequence[Run]) -> list[Plan]:
    """What failed before comes last, so that a case that always fails holds up nothing else."""
    untried: list[Plan] = []
    retried: list[Plan] = []
    for plan in plans:
        runs = [run for run in earlier if _same_setting(run, plan)]
        finished = {case for run in runs for case in run.finished_cases}
        failed = {one.case for run in runs for one in run.results if one.status == "failed"}
        groups = [
            group.only(cases)
            for group in plan.groups
            if (cases := _unfinished(group.cases, finished))
        ]
        again = tuple(group for group in groups if group.cases[0] in failed)
        if first_time := tuple(group for group in groups if group not in again):
            untried.append(replace(plan, groups=first_time))
        if again:
            retried.append(replace(plan, groups=again, is_retry=True))
    return untried + retried


def finished_part(plans: Sequence[Plan], earlier: Sequence[Run]) -> list[Run]:
    """The earlier runs, with only the cases that the suite still lists and will not repeat."""
    runs = []
    for run in earlier:
        sweeps = {c.as_asked() for plan in plans if _same_setting(run, plan) for c in plan.cases}
        wanted = {case for case in run.finished_cases if case.as_asked() in sweeps}
        kept = tuple(result for result in run.results if result.case in wanted)
        runs += [replace(run, results=kept)] if kept else []
    return runs


def _unfinished(cases: Sequence[Case], finished: set[Case]) -> list[Case]:
    left = [case for case in cases if case not in finished]
    # The caps of `tune` mean nothing without the default beside them.
    return list(cases) if left and cases[0].benchmark == TUNE else left


def _same_setting(run: Run, plan: Plan) -> bool:
    ours = replace(run.world, launcher=plan.world.launcher), run.env, run.label, run.sampling.counts
    return ours == (plan.world, recordable(plan.env), plan.label, plan.sampling.counts)
