"""Finds the ranks that the others wait for, and what they do meanwhile."""

from collections.abc import Mapping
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
# A straggler is late by this fraction of a step.
LATE_SHARE = 0.04
# It is late by half of that in this fraction of the steps.
CONSISTENT_SHARE = 0.75
# CPU cores differ by themselves. There, slow compute must cost this fraction of a step, and the
# rank must need this fraction more time than the others.
SLOW_CPU_SHARE, SLOW_CORE_SHARE = 0.15, 0.5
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


def _own_times_s(times: Mapping[str, Floats]) -> dict[Cause, Floats]:
    """By cause, the time in which a rank waits for no call. Garbage collection has its own rule."""
    zero = np.zeros_like(times["time_s"])
    own = {cause: times.get(name, zero) for cause, name in _FIGURES.items()}
    own["host"] = (
        times["time_s"] - _blocked_s(times) - sum(own.values()) - times.get("garbage_s", 0)
    )
    return own


def _blocked_s(times: Mapping[str, Floats]) -> Floats:
    return times["exposed_s"] + times.get("bubble_s", 0) + times.get("host_comm_s", 0)


def _late_places(lateness_s: Floats, own_s: Floats, step_s: float) -> np.ndarray:
    """A mask of the ranks that are late in most steps."""
    usual_s = np.median(lateness_s, axis=1)
    is_late = (lateness_s >= LATE_SHARE / 2 * step_s).mean(axis=1) >= CONSISTENT_SHARE
    is_late &= usual_s >= max(LATE_SHARE * step_s, ALSO_LATE_SHARE * usual_s.max())
    if is_late.any() and not is_late.all():
        # Along a ring, ranks that the delay has not reached yet wait as little as its source.
        extra_s = np.median(own_s - np.median(own_s[~is_late], axis=0), axis=1)
        most_s = extra_s[is_late].max()
        is_late &= extra_s >= min(most_s, most_s / 2)
    return np.asarray(is_late)


def _among(job: Job, places: list[int], compares_compute: bool) -> Straggler | None:
    times = {name: one[places] for name, one in step_times(job).items()}
    own, step_s = _own_times_s(times), float(np.median(times["time_s"]))
    delays_s = times["delay_s"] if compares_compute else _blocked_s(times) + own.pop("compute")
    own_s = np.sum(list(own.values()), axis=0)
    lateness_s = np.quantile(delays_s, 0.75, axis=0, method="higher") - delays_s
    is_late = _late_places(lateness_s, own_s, step_s)
    if not is_late.any() or is_late.all():
        return None

    def excess_s(times_s: Floats) -> float:
        others_s = np.median(times_s[~is_late], axis=0)
        return float(np.median(times_s[is_late].mean(axis=0) - others_s))

    causes = {cause: excess_s(times_s) for cause, times_s in own.items()}
    cause, delay_s = max(causes, key=causes.__getitem__), -excess_s(delays_s)
    # Without a cause in the trace, a rank only began later, as when its profiler started slowly.
    if delay_s < LATE_SHARE * step_s or causes[cause] < delay_s / (4 if job.steps > 1 else 2):
        return None
    if cause == "compute":
        is_slight = excess_s(own_s) < SLOW_CORE_SHARE * np.median(own_s[~is_late])
        is_core_noise = job.world.on_cpu and (is_slight or delay_s < SLOW_CPU_SHARE * step_s)
        if is_core_noise or is_work_varying(job):
            return None
    elif job.world.on_cpu:
        # The cores' speed varies from step to step, which blurs the delay but not its cause.
        outside_s, seen_s = excess_s(own["host"] + own["data-loader"]), lateness_s[is_late]
        delay_s = float(np.clip(outside_s, seen_s.min(), seen_s.max()))
    late = tuple(job.ranks[place].rank for place in np.array(places)[is_late])
    return Straggler(late, delay_s, cause, causes[cause])
