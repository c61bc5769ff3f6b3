"""What edits of a job's record save, and the references that they bring its ranks' work to."""

from collections.abc import Sequence

import numpy as np

from commbench.core.caching import derived
from commbench.core.grouping import group_by
from commbench.core.results import Floats
from commbench.jobs.record import COMPUTE, Job
from commbench.jobs.simulation.model import Edit, StepModel, step_model
from commbench.jobs.simulation.rank_order import HOST
from commbench.jobs.step_times import outlier_steps, typical_times
from commbench.jobs.waiting import pipelines, splits

# The noise of a job, as a fraction of its step. CPU cores vary much more than GPUs do.
LEAST_NOISE_ON_GPU, LEAST_NOISE_ON_CPU, MOST_NOISE = 0.02, 0.05, 0.1
# Calls whose waiting is unknown may take up to this fraction of the transfer time.
UNSPLIT_SHARE = 0.2


def valid_model(job: Job) -> StepModel | None:
    model = step_model(job)
    return model if model and model.is_valid else None


@derived
def knows_transfers(job: Job) -> bool:
    """Otherwise a transfer includes the wait for other ranks, which an edit would not shorten."""
    if not (model := step_model(job)):
        return False
    times_s = np.array(list(map(model.transfer_s, model.calls)))
    is_split = np.array(
        [one in splits(job) or one.group.size == 1 for one in model.calls], dtype=bool
    )
    return job.has_all_ranks and bool(times_s[~is_split].sum() <= UNSPLIT_SHARE * times_s.sum())


def typical_steps(job: Job) -> list[int]:
    return [step for step in range(job.steps) if step not in outlier_steps(job)]


def savings_s(model: StepModel, edits: Sequence[Edit]) -> Floats:
    """A row for each edit, and a column for each step."""
    return np.asarray(model.unchanged_s - model.steps_s(edits))


@derived
def noise_s(job: Job) -> float:
    """A smaller saving per step could not be told from the steps' own scatter."""
    steps_s = np.median(typical_times(job)["time_s"], axis=0)
    least = LEAST_NOISE_ON_CPU if job.world.on_cpu else LEAST_NOISE_ON_GPU
    share = np.clip(steps_s.std() / np.sqrt(len(steps_s)) / steps_s.mean(), least, MOST_NOISE)
    return float(share * steps_s.mean())


@derived
def stages(job: Job) -> list[list[int]]:
    """For each pipeline stage, its places among the traced ranks. Other jobs have one stage."""
    known, ranks = {} if job.totals else pipelines(job), [info.rank for info in job.ranks]
    found = group_by(range(len(ranks)), lambda n: known.get(ranks[n], [ranks[n]]).index(ranks[n]))
    return [found[stage] for stage in sorted(found)]


def usual_s(job: Job, model: StepModel, kind: str) -> Floats:
    """For each rank and step, the time of this kind on a rank that is like it and is not late."""
    own_s = model.own_s[kind]
    found = np.empty_like(own_s)
    for places in stages(job):
        peers = places if kind == COMPUTE or len(places) > 1 else slice(None)
        found[places] = np.quantile(own_s[peers], 0.5, axis=0, method="lower")
    if kind == HOST and job.world.on_cpu and len(stages(job)) > 1:
        # Python's work between operators grows with a stage's compute.
        compute_s = model.own_s[COMPUTE].clip(1e-9)
        found = np.maximum(found, compute_s * (own_s / compute_s).min(axis=0))
    return found


def on_time(job: Job, model: StepModel, places: Sequence[int]) -> Edit:
    """Those ranks take no longer for any kind of work than the others do."""
    work_s = {kind: own_s.copy() for kind, own_s in model.own_s.items()}
    for kind, own_s in work_s.items():
        own_s[places] = np.minimum(own_s, usual_s(job, model, kind))[places]
    return Edit(work_s)
