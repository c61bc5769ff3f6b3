"""Finds the ranks that the others wait for, and what they do meanwhile."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from commbench.core.caching import derived
from commbench.core.results import Floats
from commbench.jobs.record import Job
from commbench.jobs.step_times import step_times

Cause = Literal["host", "data-loader", "compute"]
# A straggler is late by this fraction of a step. CPU cores differ more by themselves than GPUs do.
LATE_SHARE, SLOW_CPU_SHARE = 0.04, 0.15
# It is late by half of that in this fraction of the steps.
CONSISTENT_SHARE = 0.8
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
    """A late rank is the one that waits least: the others' collectives last until it arrives."""
    ranks, samples, on_cpu = [one.rank for one in job.ranks], step_times(job), job.world.on_cpu
    if "delay_s" not in samples or len(ranks) < 2:
        return None
    step_s, delays_s = float(np.median(samples["time_s"])), samples["delay_s"]
    by_step_s = np.quantile(delays_s, 0.75, axis=0, method="higher") - delays_s
    late_s = np.median(by_step_s, axis=1)
    is_consistent = (by_step_s >= LATE_SHARE / 2 * step_s).mean(axis=1) >= CONSISTENT_SHARE
    is_late = is_consistent & (late_s >= max(LATE_SHARE * step_s, ALSO_LATE_SHARE * late_s.max()))
    # A rank that waits little in collectives can be waiting in sends and receives.
    exposed_s = np.median(samples["exposed_s"], axis=1)
    is_late &= exposed_s < np.quantile(exposed_s, 0.75, method="higher") - late_s / 4
    if not is_late.any() or is_late.all():
        return None

    def excess_s(times_s: Floats) -> float:
        return float(
            np.median(times_s[is_late].mean(axis=0) - np.median(times_s[~is_late], axis=0))
        )

    busy_s = samples["compute_s"] + samples["exposed_s"] + samples["loader_s"]
    causes: dict[Cause, float] = {
        "host": excess_s(samples["time_s"] - busy_s),
        "data-loader": excess_s(samples["loader_s"]),
        "compute": excess_s(samples["compute_s"]),
    }
    cause, delay_s = max(causes, key=causes.__getitem__), -excess_s(delays_s)
    least_share = SLOW_CPU_SHARE if on_cpu and cause == "compute" else LATE_SHARE
    # Without a cause in the trace, a rank only began later, as when its profiler started slowly.
    if delay_s < least_share * step_s or causes[cause] < delay_s / 4:
        return None
    if on_cpu and cause != "compute":
        # The cores' speed varies from step to step, which blurs the delay but not its cause.
        outside_s = excess_s(samples["time_s"] - samples["compute_s"] - samples["exposed_s"])
        seen_s = by_step_s[is_late]
        delay_s = float(np.clip(outside_s, seen_s.min(), seen_s.max()))
    late = tuple(rank for rank, flag in zip(ranks, is_late, strict=True) if flag)
    return Straggler(late, delay_s, cause, causes[cause])
