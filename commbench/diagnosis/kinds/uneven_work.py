"""Work that differs between a job's ranks or steps, with no single rank at fault."""

import numpy as np

from commbench.diagnosis.kind import Change, Changes, Kind
from commbench.diagnosis.kinds.experts import expert_load
from commbench.jobs.record import COMPUTE, LOADER, Job
from commbench.jobs.simulation.model import Edit, StepModel, step_model
from commbench.jobs.simulation.rank_order import HOST
from commbench.jobs.simulation.savings import noise_s, stages, usual_s
from commbench.jobs.stalls import backward_compute_s, is_work_varying, stalls_of
from commbench.jobs.step_times import step_numbers
from commbench.jobs.straggler import straggler_of
from commbench.text.numbers import format_seconds
from commbench.text.wording import rank_list

UNEVEN_WORK = Kind(
    "uneven-work",
    "Ranks that are late in turn",
    73,
    "Find what a rank does in some steps only, and do it on all ranks in the same step.",
    fault=False,
)
# CPU cores differ by themselves: ranks must differ by this fraction of their own time.
UNEVEN_ON_CPU = 0.4
_PLACES = {COMPUTE: "compute", HOST: "host code", LOADER: "the data loader"}


@UNEVEN_WORK.in_jobs
def _uneven_work(job: Job) -> Changes:
    model, stalls = step_model(job), stalls_of(job)
    if not model or len(job.ranks) < 2 or straggler_of(job) or expert_load(job):
        return
    stalled = stalls.numbers if stalls else ()
    steps = [n for n, number in enumerate(step_numbers(job)) if number not in stalled]
    if len(steps) < 2:
        return
    total_s = sum(one[:, steps].mean() for one in model.own_s.values())
    if is_work_varying(job):
        yield _unequal_inputs(job, model, steps)
    elif not job.world.on_cpu or _gap_s(job, model, steps, *_PLACES) > UNEVEN_ON_CPU * total_s:
        yield _late_in_turn(job, model, steps)


def _gap_s(job: Job, model: StepModel, steps: list[int], *kinds: str) -> float:
    """By how much the slowest rank of a step exceeds the usual one."""
    excess_s = sum(model.own_s[kind] - usual_s(job, model, kind) for kind in kinds)
    return float(np.max(excess_s, axis=0)[steps].mean())


def _unequal_inputs(job: Job, model: StepModel, steps: list[int]) -> Change:
    backward_s = backward_compute_s(job)
    return Change(
        "The ranks get unequal work: the slowest of a step computes "
        f"{format_seconds(_gap_s(job, model, steps, COMPUTE))} longer than the others. The "
        f"backward passes differ up to {backward_s.max() / backward_s.min():.1f}-fold.",
        Edit(balanced=stages(job)),
        steps=steps,
        remedy="Group or pack the samples by length, so that all ranks get equally many tokens.",
        changes_numerics=True,
    )


def _late_in_turn(job: Job, model: StepModel, steps: list[int]) -> Change:
    gap_s, kind = max((_gap_s(job, model, steps, one), one) for one in _PLACES)
    longer = f"{format_seconds(gap_s)} longer in {_PLACES[kind]} than the others"
    slowest = {job.ranks[place].rank for place in model.own_s[kind][:, steps].argmax(axis=0)}
    if gap_s < noise_s(job):
        evidence = "The ranks compute equally much, but another is the slowest before each call."
        remedy = "Balance each layer's work, such as the tokens that go to each rank's experts."
    elif len(slowest) == 1:
        evidence = f"In every step, {rank_list(slowest)} spends {longer}."
        remedy = "Check that all ranks get equal work, and that its device is as fast."
    else:
        evidence = f"The ranks are late in turn: the last of a step spends {longer}."
        remedy = UNEVEN_WORK.remedy
    work_s = {one: np.minimum(model.own_s[one], usual_s(job, model, one)) for one in (HOST, LOADER)}
    return Change(evidence, Edit(work_s, balanced=stages(job)), steps=steps, remedy=remedy)
