"""Finds what an earlier pass through a suite has finished, and what is left."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from commbench.spec.plan import TUNE, Case, Plan
from commbench.spec.results import Run
from commbench.spec.variables import recordable


def latest_pass(stored: Sequence[Run], suite: str) -> list[Run]:
    """`stored` is oldest first. A pass has one id, however often it was resumed."""
    runs = [run for run in stored if run.suite == suite]
    return [run for run in runs if run.suite_id == runs[-1].suite_id]


def what_is_left(plans: Sequence[Plan], earlier: Sequence[Run]) -> list[Plan]:
    """What failed before comes last, so that a case that always fails holds up nothing else."""
    left = []
    for plan in plans:
        results = [result for run in earlier if _same_setting(run, plan) for result in run.results]
        finished = {result.case for result in results if result.status != "failed"}
        failed = {result.case for result in results} - finished
        groups = [
            group.only(cases)
            for group in plan.groups
            if (cases := _unfinished(group.cases, finished))
        ]
        # The native link stays first: a socket that has been paced keeps part of that state.
        groups.sort(key=lambda one: (one.cases[0].emulated, one.cases[0] in failed))
        if groups:
            retried = any(case in failed for group in groups for case in group.cases)
            left.append((retried, replace(plan, groups=tuple(groups))))
    return [plan for _, plan in sorted(left, key=lambda pair: pair[0])]


def finished_part(plans: Sequence[Plan], earlier: Sequence[Run]) -> list[Run]:
    """The earlier runs, with only the cases that the suite still lists and will not repeat."""
    runs = []
    for run in earlier:
        sweeps = {case for plan in plans if _same_setting(run, plan) for case in _asked(plan.cases)}
        kept = tuple(
            result
            for result in run.results
            if result.status != "failed" and _asked([result.case]) <= sweeps
        )
        runs += [replace(run, results=kept)] if kept else []
    return runs


def _asked(cases: Sequence[Case]) -> set[Case]:
    return {case.as_asked() for case in cases}


def _unfinished(cases: Sequence[Case], finished: set[Case]) -> list[Case]:
    left = [case for case in cases if case not in finished]
    # The caps of `tune` mean nothing without the default beside them.
    return list(cases) if left and cases[0].benchmark == TUNE else left


def _same_setting(run: Run, plan: Plan) -> bool:
    def counts(one: Run | Plan) -> tuple[int | None, int | None]:
        return one.sampling.iters, one.sampling.warmup

    ours = run.world, run.env, run.label, counts(run)
    return ours == (plan.world, recordable(plan.env), plan.label, counts(plan))
