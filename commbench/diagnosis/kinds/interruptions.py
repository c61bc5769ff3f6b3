"""What stops a job's ranks in some steps: garbage collection, checkpoints and the like."""

import numpy as np

from commbench.diagnosis.kind import Change, Changes, Kind
from commbench.jobs.record import GARBAGE, Job
from commbench.jobs.simulation.model import Edit, step_model
from commbench.jobs.simulation.rank_order import HOST
from commbench.jobs.simulation.savings import noise_s
from commbench.jobs.stalls import stalls_of
from commbench.jobs.step_times import step_numbers
from commbench.text.numbers import format_seconds
from commbench.text.wording import capitalized, few, rank_list

GARBAGE_COLLECTION = Kind(
    "garbage-collection",
    "Garbage collection",
    74,
    "Freeze the objects that exist after setup, and collect rarely, on all ranks in the same step.",
    fault=False,
)
PERIODIC_STALL = Kind(
    "periodic-stall",
    "Stalls",
    75,
    "If that is a checkpoint, save it asynchronously. If it is an evaluation, share it among all "
    "ranks.",
    fault=False,
)


@GARBAGE_COLLECTION.in_jobs
def _collections(job: Job) -> Changes:
    if (model := step_model(job)) and (own_s := model.own_s[GARBAGE]).max() > noise_s(job):
        ranks = tuple(
            info.rank
            for info, one in zip(job.ranks, own_s, strict=True)
            if one.max() > noise_s(job)
        )
        evidence = (
            f"Python's garbage collector stops {rank_list(ranks)} for up to "
            f"{format_seconds(own_s.max())} in a step, and the other ranks wait."
        )
        edit, code = (
            Edit({GARBAGE: 0 * own_s}),
            "gc.freeze(); gc.disable()  # and gc.collect() every 100 steps",
        )
        yield Change(evidence, edit, steps=range(job.steps), ranks=ranks, code=code)


@PERIODIC_STALL.in_jobs
def _stalls(job: Job) -> Changes:
    if not ((stalls := stalls_of(job)) and (model := step_model(job))):
        return
    added, steps = format_seconds(stalls.added_s), few(map(str, stalls.numbers), 4)
    evidence = f"Step {steps} took {added} longer than the others. "
    evidence += f"The saving assumes one such step in {stalls.period:.0f}."
    if len(stalls.numbers) > 1:
        evidence = f"One step in {stalls.period:.0f} takes {added} longer (steps {steps})."
    ranks: tuple[int, ...] = ()
    if traced := [n for n, number in enumerate(step_numbers(job)) if number in stalls.numbers]:
        excess_s = {
            kind: one[:, traced].mean(axis=1) - np.median(one, axis=1)
            for kind, one in model.own_s.items()
        }
        kind = max(excess_s, key=lambda one: excess_s[one].max())
        is_stalled = excess_s[kind] > stalls.added_s / 2
        ranks = tuple(info.rank for info, flag in zip(job.ranks, is_stalled, strict=True) if flag)
        where = "host code" if kind == HOST else kind
        evidence += f" {capitalized(rank_list(ranks))} spent that time in {where}." if ranks else ""
    yield Change(evidence, saving_s=stalls.added_s / stalls.period, ranks=ranks)
