"""A data loader or a host that cannot keep the devices of a job busy."""

import numpy as np

from commbench.diagnosis.kind import Change, Changes, Kind
from commbench.jobs.record import LOADER, Job
from commbench.jobs.simulation.model import Edit, step_model
from commbench.jobs.simulation.rank_order import HOST
from commbench.jobs.simulation.savings import noise_s, stages, typical_steps, usual_s
from commbench.jobs.step_times import overhead_s
from commbench.text.numbers import format_seconds

DATA_LOADER = Kind(
    "data-loader",
    "A slow data loader",
    77,
    "Give the DataLoader more workers, each of which holds a few batches in host memory.",
    fault=False,
)
HOST_BOUND = Kind(
    "host-bound",
    "A host that cannot keep the device busy",
    78,
    "Launch fewer kernels with torch.compile or CUDA graphs, use larger batches, and avoid calls "
    "that wait for the GPU, such as .item().",
    fault=False,
)
# Every job spends up to this fraction of a step in host code.
USUAL_ON_GPU, USUAL_ON_CPU = 0.1, 0.35


@DATA_LOADER.in_jobs
def _slow_loader(job: Job) -> Changes:
    if not (model := step_model(job)):
        return
    own_s, steps = model.own_s[LOADER], typical_steps(job)
    # One slow loader is a straggler, and only a pipeline's first stage need load anything.
    shared_s = np.quantile(own_s[stages(job)[0]][:, steps].mean(axis=1), 0.5, method="lower")
    if shared_s > noise_s(job):
        evidence = f"The ranks wait {format_seconds(shared_s)} per step for their data loaders."
        code = "DataLoader(..., num_workers=4, persistent_workers=True)"
        yield Change(evidence, Edit({LOADER: 0 * own_s}), code=code)


@HOST_BOUND.in_jobs
def _slow_host(job: Job) -> Changes:
    if not (model := step_model(job)):
        return
    steps, shared_s = typical_steps(job), (usual_s(job, model, HOST) - overhead_s(job)).clip(0)
    mean_s, edit = shared_s[:, steps].mean(), Edit({HOST: (model.own_s[HOST] - shared_s).clip(0)})
    share, amount = mean_s / model.recorded_s[steps].mean(), format_seconds(mean_s)
    if job.world.on_cpu and share > USUAL_ON_CPU:
        evidence = f"The ranks spend {amount} per step in Python, outside of any operator."
        yield Change(evidence, edit, remedy="Look for data loading, logging or I/O in the loop.")
    elif not job.world.on_cpu and share > USUAL_ON_GPU:
        evidence = f"The GPU waits {amount} per step for the host to launch kernels."
        if not job.untraced_s:
            evidence += " Some of that is the profiler's overhead, which a trace does not show."
        yield Change(evidence, edit)
