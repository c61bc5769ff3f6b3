"""What a pipeline loses while it fills and drains, and to stages of unequal size."""

from collections import Counter

import numpy as np

from commbench.core.results import Floats
from commbench.diagnosis.kind import Change, Changes, Kind
from commbench.jobs.record import COMPUTE, Job
from commbench.jobs.roles import call_roles
from commbench.jobs.simulation.model import Edit
from commbench.jobs.simulation.rank_order import HOST
from commbench.jobs.simulation.savings import stages, typical_steps, valid_model
from commbench.jobs.step_times import typical_times
from commbench.text.numbers import format_seconds
from commbench.text.wording import counted

PIPELINE_BUBBLE = Kind(
    "pipeline-bubble",
    "The pipeline's bubble",
    79,
    "Split the same batch into twice as many microbatches, if they stay large enough to keep a "
    "device busy.",
    fault=False,
)
STAGE_IMBALANCE = Kind(
    "stage-imbalance",
    "Uneven pipeline stages",
    80,
    "Move layers from it to the other stages, which then need the memory for them.",
    fault=False,
)
# CPU cores differ by themselves.
UNEVEN_ON_GPU, UNEVEN_ON_CPU = 1.05, 1.4


@PIPELINE_BUBBLE.in_jobs
def _bubble(job: Job) -> Changes:
    if len(stages(job)) < 2 or not (job.has_all_ranks and (model := valid_model(job))):
        return
    # The busiest stage waits only while the pipeline fills and drains. Halving a microbatch
    # halves that.
    times = typical_times(job)
    busiest = max(stages(job), key=lambda places: times["compute_s"][places].mean())
    bubble_s = float(times["bubble_s"][busiest].mean(axis=1).min())
    first, roles = next(iter(job.records.values())), call_roles(job)
    sends = Counter(call.step for call in first.calls if call.sends_to and roles[call] == "pp")
    most_sends = max(sends.values(), default=0)
    evidence = (
        f"Even the busiest stage waits {format_seconds(bubble_s)} per step while the pipeline "
        f"fills and drains. The first stage makes {counted(most_sends, 'send')} per step."
    )
    # The host's work is the same for a microbatch of any size, so it doubles.
    steps = typical_steps(job)
    saving_s = bubble_s / 2 - model.own_s[HOST][busiest][:, steps].mean()
    most_s = model.unchanged_s[steps].mean() - 2 * model.host_limit_s(Edit(), steps)
    yield Change(evidence, saving_s=float(min(saving_s, most_s)), changes_numerics=True)


@STAGE_IMBALANCE.in_jobs
def _uneven_stages(job: Job) -> Changes:
    if len(stages(job)) < 2 or not (job.has_all_ranks and (model := valid_model(job))):
        return
    steps = typical_steps(job)

    def loads_of(kind: str) -> Floats:
        """One slow replica does not make its stage slow."""
        means_s = model.own_s[kind][:, steps].mean(axis=1)
        usual_s = [np.quantile(means_s[one], 0.5, method="lower") for one in stages(job)]
        return np.asarray(np.maximum(usual_s, 1e-9))

    loads_s = loads_of(COMPUTE)
    most, least = int(loads_s.argmax()), int(loads_s.argmin())
    ratio = loads_s[most] / loads_s[least]
    if ratio > (UNEVEN_ON_CPU if job.world.on_cpu else UNEVEN_ON_GPU):
        # On a CPU, Python's work between the operators moves with the layers.
        work_s = {
            kind: model.own_s[kind].copy() for kind in (COMPUTE, HOST)[: 1 + job.world.on_cpu]
        }
        for kind, own_s in work_s.items():
            for places, factor in zip(
                stages(job), loads_of(kind).mean() / loads_of(kind), strict=True
            ):
                own_s[places] *= factor
        evidence = f"Stage {most} has {ratio:.1f} times the compute of stage {least}."
        ranks = tuple(job.ranks[place].rank for place in stages(job)[most])
        yield Change(evidence, Edit(work_s), ranks=ranks)
