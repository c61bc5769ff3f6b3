"""Says how long a job's step is, and where it goes. What would shorten it is in `diagnosis`."""

from collections.abc import Iterator, Sequence

import numpy as np

from commbench.analysis.summary import NEGLIGIBLE_SHARE
from commbench.jobs.buckets import best_cap, cap_in_use
from commbench.jobs.rank_rows import lacks_communication, skipped_steps
from commbench.jobs.record import Job, UnknownKernel
from commbench.jobs.role_rows import role_name
from commbench.jobs.role_totals import RoleTotal, role_totals
from commbench.jobs.simulation.model import step_model
from commbench.jobs.simulation.savings import noise_s, typical_steps
from commbench.jobs.step_times import (
    outlier_steps,
    overhead_s,
    own_step_s,
    step_numbers,
    step_times,
    typical_times,
)
from commbench.jobs.straggler import straggler_of
from commbench.jobs.traces.known_kernels import suspicion
from commbench.text.numbers import format_seconds, percent
from commbench.text.wording import counted, few, listed, printable
from commbench.tuning.caps import cap_setting

# A share of a step that is worth a sentence.
NOTABLE_SHARE = 0.1


class TypicalStep:
    def __init__(self, job: Job) -> None:
        self._times = typical_times(job)
        self.traced_s = float(np.median(self._times["time_s"].mean(axis=1)))
        self.time_s = self.traced_s - overhead_s(job)

    def mean_of(self, name: str) -> float:
        """Over all ranks."""
        return float(self._times[name].mean()) if name in self._times else 0.0

    def share(self, time_s: float) -> str:
        return f"{percent(min(time_s / self.time_s, 1))} of the step ({format_seconds(time_s)})"


def length_sentences(job: Job) -> Iterator[str]:
    step, outliers, numbers = TypicalStep(job), outlier_steps(job), step_numbers(job)
    kind = " ".join(filter(None, ["typical" if outliers else "", job.step_kind, "step"]))
    if "partial-step" in job.trace_gaps:
        yield f"The GPU's events end within the first step, after {format_seconds(step.time_s)}."
    elif overhead_s(job):
        own, traced = format_seconds(own_step_s(job) or 0.0), format_seconds(step.traced_s)
        yield f"A {kind} takes {own}, and {traced} under the profiler."
    else:
        yield f"A {kind} takes {format_seconds(step.time_s)}."
    if outliers:
        steps_s = np.median(step_times(job)["time_s"], axis=0)
        named = listed([f"{numbers[n]} ({format_seconds(steps_s[n])})" for n in outliers[:6]])
        verb = "Step {} is an outlier" if len(outliers) == 1 else "Steps {} are outliers"
        yield f"{verb.format(named)}, which only the tables include."
    if skipped := skipped_steps(job):
        steps = "step" if len(skipped) == 1 else "steps"
        yield f"The gradient scaler skipped the update in {steps} {few(map(str, skipped), 6)}."


def communication_sentences(job: Job) -> Iterator[str]:
    """Means over the ranks."""
    step, steps = TypicalStep(job), typical_steps(job)
    exposed_s, bubble_s = step.mean_of("exposed_s"), step.mean_of("bubble_s")
    if step.mean_of("comm_s") < NEGLIGIBLE_SHARE * step.time_s and not bubble_s:
        yield _little_communication(job, step.mean_of("comm_s"))
        return
    added_s, totals = exposed_s, [one for one in role_totals(job) if not one.on_host]
    if not job.world.on_cpu and (model := step_model(job)):
        own_s = sum(float(one[:, steps].mean()) for one in model.own_s.values())
        waited_s = step.mean_of("time_s") - own_s - bubble_s - step.mean_of("host_comm_s")
        added_s = max(waited_s, 0.0) if waited_s < (1 - NOTABLE_SHARE) * exposed_s else exposed_s
    amount = f"{format_seconds(added_s)} to it ({percent(min(added_s / step.time_s, 1))})"
    if any(one.role == "pp" and one.wait_s is None for one in totals):
        lack = "do not name each send's peer" if job.has_all_ranks else "are not of all ranks"
        yield (
            f"Calls that block add {amount}. That includes the pipeline's bubble, or a part of it, "
            f"because the traces {lack}."
        )
        return
    if totals and all(one.wait_s is not None for one in totals if one.exposed_s.any()):
        parts = _parts(totals, steps, added_s)
        details = f": {listed(list(parts.values()))}" if len(parts) > 1 else ""
        yield f"Communication adds {amount}{details or ''.join(f', in {one}' for one in parts)}."
    else:
        yield f"Communication adds {amount}, with any wait for other ranks."
    if exposed_s - added_s > NEGLIGIBLE_SHARE * step.time_s:
        yield (
            f"No compute covers another {format_seconds(exposed_s - added_s)} of it, but the GPU "
            "would wait for the host then anyway."
        )
    if bubble_s:
        yield f"The pipeline's bubble is {step.share(bubble_s)}."


def _parts(totals: Sequence[RoleTotal], steps: Sequence[int], added_s: float) -> dict[str, str]:
    """Roles can overlap each other, so this scales them to add up to `added_s`."""
    names = [f"{role_name(one.role)} transfers" for one in totals]
    names = ["transfers"] if names == ["other transfers"] else names
    times_s = {
        name: float(one.exposed_transfer_s[steps].mean())
        for name, one in zip(names, totals, strict=True)
    }
    times_s["waiting"] = sum(float(one.exposed_s[steps].mean()) for one in totals) - sum(
        times_s.values()
    )
    shares = {name: one / max(sum(times_s.values()), 1e-12) for name, one in times_s.items()}
    return {
        name: f"{format_seconds(share * added_s)} of {name}"
        for name, share in shares.items()
        if share > NEGLIGIBLE_SHARE
    }


def _little_communication(job: Job, comm_s: float) -> str:
    """On GPUs, having recognized little communication does not show that there is little."""
    if "other-threads" in job.trace_gaps:
        return f"The main thread's calls take {format_seconds(comm_s)}. Another's are not traced."
    if job.world.on_cpu or (comm_s and not (job.unknown_kernels or job.totals)):
        amount = f"Communication is negligible: {format_seconds(comm_s)} per step."
        return amount if comm_s else "The trace shows no calls of torch.distributed."
    found = "commbench recognized no communication"
    if comm_s:
        found = f"The communication that commbench recognized takes only {format_seconds(comm_s)}"
    elif not lacks_communication(job) and job.groups:
        return "The job has one rank, and so no communication."
    if not job.unknown_kernels:
        return f"{found}. The ranks may communicate in a way that the trace does not show."
    names = listed([printable(one.name) for one in job.unknown_kernels])
    others = "" if job.has_all_ranks else " Other ranks' traces could reveal that."
    return (
        f"{found}, but other kernels may communicate too.{others} The most costly unknown ones are "
        f"{names}. To count some, import the traces with --comm-kernels REGEX."
    )


def suspect_kernels(job: Job) -> list[UnknownKernel]:
    return [one for one in job.unknown_kernels if suspicion(one) >= 1 and job.world.world_size > 1]


def may_lack_communication(job: Job) -> bool:
    return (
        lacks_communication(job) or bool(suspect_kernels(job)) or "other-threads" in job.trace_gaps
    )


def step_sentences(job: Job) -> Iterator[str]:
    """Idle time that no cause accounts for."""
    step = TypicalStep(job)
    if (suspects := suspect_kernels(job)) and step.mean_of(
        "comm_s"
    ) >= NEGLIGIBLE_SHARE * step.time_s:
        names = listed([f"{printable(one.name)} ({percent(one.share)})" for one in suspects])
        yield (
            f"Unknown kernels take much of the step, and count as compute: {names}. If one "
            "communicates, add --comm-kernels REGEX."
        )
    if (gloo_s := step.mean_of("host_comm_s")) > NEGLIGIBLE_SHARE * step.time_s:
        yield f"The GPU is idle for {step.share(gloo_s)} while the host waits in Gloo's calls."
    if (copy_s := step.mean_of("copy_s")) > NOTABLE_SHARE * step.time_s:
        yield f"The GPU only copies memory for {step.share(copy_s)}."
    if (queued_s := step.mean_of("queued_s")) > NOTABLE_SHARE * step.time_s and not straggler_of(
        job
    ):
        yield (
            f"For {step.share(queued_s)}, the GPU is idle although a kernel has been launched. "
            "Another process may share it, or the trace may lack kernels."
        )


def bucket_sentences(job: Job) -> Iterator[str]:
    if (own := cap_in_use(job)) and own.step_s - best_cap(job)[0].step_s < noise_s(job):
        setting = cap_setting(own.cap, sum(own.bucket_bytes))
        yield (
            f"DDP sends {counted(len(own.bucket_bytes), 'bucket')}, as with {setting}. No other "
            f"size is predicted to save more than {percent(best_cap(job)[1])}."
        )
