"""Finds the ranks that the others wait for, and what they do meanwhile."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from commbench.core.caching import derived
from commbench.core.results import Floats
from commbench.jobs.record import Job
from commbench.jobs.simulation.savings import (
    noise_s,
    on_time,
    savings_s,
    stages,
    typical_steps,
    valid_model,
)
from commbench.jobs.stalls import is_work_varying
from commbench.jobs.step_times import step_times

Cause = Literal["host", "data-loader", "compute", "device", "memory-copies"]
# The figure behind each cause. The rest of a rank's own time is the host's.
_FIGURES: dict[Cause, str] = {
    "compute": "compute_s",
    "data-loader": "loader_s",
    "device": "queued_s",
    "memory-copies": "copy_s",
}
# A straggler is late by this fraction of a step. CPU cores differ more by themselves than GPUs do.
LATE_SHARE, SLOW_CPU_SHARE = 0.04, 0.15
# On a CPU, a rank with slow compute also needs this fraction more time than the others.
SLOW_CORE_SHARE = 0.5
# It is late by half of that in this fraction of the steps.
CONSISTENT_SHARE = 0.75
# Ranks that are late by this fraction of the latest rank's delay are named with it.
ALSO_LATE_SHARE = 0.7


@dataclass(frozen=True)
class Straggler:
    ranks: tuple[int, ...]
    # Per step.
    late_s: float
    cause: Cause
    # How much longer per step than the other ranks they spend on it.
    cause_s: float


@derived
def straggler_of(job: Job) -> Straggler | None:
    """A late rank is the one that waits least, in all its process groups together.

    That follows a wait across groups: a rank that only passes a delay on has waited for it itself.
    """
    if "delay_s" not in step_times(job) or len(job.ranks) < 2:
        return None
    # A pipeline's stages compute different things, so only like stages show slow compute.
    found = [_among(job, own, compares_compute=True) for own in stages(job) if len(own) > 1]
    if len(stages(job)) > 1:
        found.append(_among(job, list(range(len(job.ranks))), compares_compute=False))
    latest = max(filter(None, found), key=lambda one: one.late_s, default=None)
    return latest if latest and _delays_the_step(job, latest) else None


def _delays_the_step(job: Job, straggler: Straggler) -> bool:
    """A pipeline stage, for one, can be slow while no other stage needs it."""
    if not (model := valid_model(job)):
        return True
    places = [place for place, info in enumerate(job.ranks) if info.rank in straggler.ranks]
    (saved_s,) = savings_s(model, [on_time(job, model, places)])
    least_s = noise_s(job) if job.world.on_cpu else LATE_SHARE / 4 * np.median(model.recorded_s)
    return bool(saved_s[typical_steps(job)].mean() >= least_s)


def _among(job: Job, places: list[int], compares_compute: bool) -> Straggler | None:
    times = {name: one[places] for name, one in step_times(job).items()}
    zero = np.zeros_like(times["time_s"])
    own = {cause: times.get(name, zero) for cause, name in _FIGURES.items()}
    blocked_s = times["exposed_s"] + times.get("bubble_s", zero) + times.get("host_comm_s", zero)
    # Garbage collection is a cause of its own.
    own["host"] = times["time_s"] - blocked_s - sum(own.values()) - times.get("garbage_s", zero)
    step_s, delays_s = float(np.median(times["time_s"])), times["delay_s"]
    if not compares_compute:
        delays_s = blocked_s + own.pop("compute")
    by_step_s = np.quantile(delays_s, 0.75, axis=0, method="higher") - delays_s
    late_s = np.median(by_step_s, axis=1)
    is_consistent = (by_step_s >= LATE_SHARE / 2 * step_s).mean(axis=1) >= CONSISTENT_SHARE
    is_late = is_consistent & (late_s >= max(LATE_SHARE * step_s, ALSO_LATE_SHARE * late_s.max()))
    if not is_late.any() or is_late.all():
        return None

    # Along a ring, ranks that the delay has not reached yet wait as little as its source.
    own_s = sum(own.values(), zero)
    extra_s = np.median(own_s - np.median(own_s[~is_late], axis=0), axis=1)
    most_s = extra_s[is_late].max()
    is_late &= extra_s >= min(most_s, most_s / 2)

    def excess_s(times_s: Floats) -> float:
        return float(
            np.median(times_s[is_late].mean(axis=0) - np.median(times_s[~is_late], axis=0))
        )

    causes = {cause: excess_s(times_s) for cause, times_s in own.items()}
    cause, delay_s = max(causes, key=causes.__getitem__), -excess_s(delays_s)
    least_share = SLOW_CPU_SHARE if job.world.on_cpu and cause == "compute" else LATE_SHARE
    # Without a cause in the trace, a rank only began later, as when its profiler started slowly.
    if delay_s < least_share * step_s or causes[cause] < delay_s / (4 if job.steps > 1 else 2):
        return None
    if cause == "compute" and is_work_varying(job):
        return None
    if (
        cause == "compute"
        and job.world.on_cpu
        and excess_s(own_s) < SLOW_CORE_SHARE * np.median(own_s[~is_late])
    ):
        return None
    if job.world.on_cpu and cause != "compute":
        # The cores' speed varies from step to step, which blurs the delay but not its cause.
        outside_s = excess_s(own["host"] + own["data-loader"])
        seen_s = by_step_s[is_late]
        delay_s = float(np.clip(outside_s, seen_s.min(), seen_s.max()))
    late = tuple(job.ranks[place].rank for place in np.array(places)[is_late])
    return Straggler(late, delay_s, cause, causes[cause])
