"""Finds what an earlier pass through a suite has finished, and what is left."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from commbench.core.case import Case
from commbench.core.plan import Plan
from commbench.core.results import Run, new_id, redacted, redacted_run
from commbench.core.variables import hidden_names, recordable
from commbench.planning.suites import Suite
from commbench.text.wording import counted, note


def resume(
    plans: Sequence[Plan], suite: Suite, stored: Sequence[Run] | None, folder: Path
) -> tuple[list[Plan], list[Run]]:
    """What is left, and what is finished. `stored` is oldest first, or None to start again."""
    runs = [redacted_run(run) for run in stored or () if run.suite == suite.name]
    # A pass has one id, however often it was resumed.
    suite_id = runs[-1].suite_id if runs else new_id(datetime.now(UTC))
    earlier = [run for run in runs if run.suite_id == suite_id]
    # An edit may have changed a value that the results do not show.
    earlier = [
        one for one in earlier if one.started_at > suite.written_at or not hidden_names(one.env)
    ]
    left = _what_is_left(plans, earlier)
    if earlier:
        total, to_do = (sum(len(plan.cases) for plan in some) for some in (plans, left))
        note(
            f"Resuming {suite.name} of {earlier[0].started_at:%Y-%m-%d %H:%M} UTC: "
            f"{total - to_do} of {counted(total, 'case')} finished with these settings, "
            f"{to_do or 'none'} left."
        )
    elif stored is not None:
        note(
            f"{folder} has no earlier run of {suite.name}, so the suite starts from the beginning."
        )
    left = [replace(plan, suite=suite.name, suite_id=suite_id) for plan in left]
    return left, _finished_part(plans, earlier)


def _what_is_left(plans: Sequence[Plan], earlier: Sequence[Run]) -> list[Plan]:
    """Cases that failed before come last, so that one that always fails blocks nothing else."""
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
        again = tuple(group for group in groups if redacted(group.cases[0]) in failed)
        if first_time := tuple(group for group in groups if group not in again):
            untried.append(replace(plan, groups=first_time))
        if again:
            retried.append(replace(plan, groups=again, is_retry=True))
    return untried + retried


def _finished_part(plans: Sequence[Plan], earlier: Sequence[Run]) -> list[Run]:
    """The earlier runs, with only the cases that the suite still lists and will not repeat."""
    runs = []
    for run in earlier:
        cases = (case for plan in plans if _same_setting(run, plan) for case in plan.cases)
        sweeps = {redacted(case).as_planned() for case in cases}
        wanted = {case for case in run.finished_cases if case.as_planned() in sweeps}
        kept = tuple(result for result in run.results if result.case in wanted)
        runs += [replace(run, results=kept)] if kept else []
    return runs


def _unfinished(cases: Sequence[Case], finished: set[Case]) -> list[Case]:
    left = [case for case in cases if redacted(case) not in finished]
    # Cases that a benchmark picks itself are compared with the whole sweep.
    return list(cases) if left and cases[0].picks_cases else left


def _same_setting(run: Run, plan: Plan) -> bool:
    ours = replace(run.world, launcher=plan.world.launcher), run.env, run.label, run.sampling.counts
    return ours == (plan.world, recordable(plan.env), plan.label, plan.sampling.counts)
