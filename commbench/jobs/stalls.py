"""Tells steps that stalled, as for a checkpoint, from steps that had more to compute."""

from dataclasses import dataclass

import numpy as np

from commbench.core.caching import derived
from commbench.core.results import Floats
from commbench.jobs.intervals import covered_s, within
from commbench.jobs.record import COMPUTE, Job
from commbench.jobs.step_times import OUTLIER_RATIO, step_numbers, step_times

# Inputs differ in size if the backward pass's compute varies by this factor.
VARYING_ON_GPU, VARYING_ON_CPU = 1.2, 2.5
# Before this step, a job is still compiling and building its buckets.
FIRST_STEADY_STEP = 4
# Fewer slow steps than this count only if they take so many times as long as the others.
RECURRING_COUNT, RARE_RATIO = 3, 2.0


@dataclass(frozen=True)
class Stalls:
    numbers: list[int]
    # The mean of what each adds.
    added_s: float
    # The steps from one to the next. With a single stall, it is all the steps that were seen.
    period: float


@derived
def backward_compute_s(job: Job) -> Floats:
    """By rank and step. It follows the size of the inputs, and no stall adds to it."""
    return np.array(
        [
            covered_s(within(one.work[COMPUTE], one.work["backward"]), one.windows[: job.steps])
            for one in job.records.values()
        ]
    )


def is_work_varying(job: Job) -> bool:
    """Whether a rank's inputs differ in size from step to step."""
    if job.totals or not (times_s := backward_compute_s(job)).all():
        return False
    least = VARYING_ON_CPU if job.world.on_cpu else VARYING_ON_GPU
    return bool(np.median(times_s.max(axis=1) / times_s.min(axis=1)) > least)


@derived
def stalls_of(job: Job) -> Stalls | None:
    """Among the traced steps, and those that `profile` timed before and after them."""
    if job.steps < 3 or job.totals or is_work_varying(job):
        return None
    times, numbers = step_times(job), step_numbers(job)
    traced_s = np.median(times["time_s"], axis=0) - times["garbage_s"].max(axis=0)
    usual_s = float(np.median(times["time_s"]))
    steps_s = dict(zip(numbers, traced_s.tolist(), strict=True))
    if job.is_imported:
        # Starting a profiler stalls the first step.
        del steps_s[numbers[0]]
    # The step in which the trace is saved has no time.
    before = enumerate(job.untraced_s, numbers[0] - len(job.untraced_s))
    steps_s |= {n: time_s for n, time_s in before if time_s and n >= FIRST_STEADY_STEP}
    steps_s |= enumerate(job.later_s, numbers[-1] + 2)
    slow = {n: time_s for n, time_s in sorted(steps_s.items()) if time_s > OUTLIER_RATIO * usual_s}
    longest = {n: time_s for n, time_s in slow.items() if time_s > RARE_RATIO * usual_s}
    is_regular = len(slow) >= RECURRING_COUNT and np.ptp(np.diff(list(slow))) <= 1
    if not (found := slow if is_regular else longest):
        return None
    if len(found) == 1 and min(found) < numbers[0]:
        # It may be the end of the warm-up.
        return None
    period = float(np.diff(list(found)).mean()) if len(found) > 1 else 0.0
    # Stalls that came close together, and never again, are not that frequent.
    period = period if period * (len(found) + 1) >= len(steps_s) else len(steps_s) / len(found)
    return Stalls(list(found), float(np.mean(list(found.values()))) - usual_s, period)
