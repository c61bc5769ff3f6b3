"""Reads --measured: a step time or a job's result, and the flags that describe that run."""

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from commbench.core.errors import UsageError, choose, flag_of
from commbench.core.files import user_path
from commbench.core.units import NUMBER
from commbench.prediction.cluster import shipped_clusters
from commbench.prediction.options import DEFAULT_CLUSTER, OPTIONS
from commbench.text.wording import listed, note

EXAMPLE = '--measured "4.2s --gpus 8 --global-batch 16 --tp 2"'
# What a run has unless it says otherwise. The rest, such as the model, is the prediction's.
_LAYOUT = {"tp": 1, "pp": 1, "cp": 1, "interleave": 1, "shard_size": None}
_SETTINGS = {"microbatch_size": 1, "zero": 1, "recompute": "none"}
_NEEDED = ("gpus", "global_batch")
_FLAGS = [name.replace("_", "-") for name in OPTIONS if name != "measured"]
_TIME = re.compile(NUMBER + r"(ms|s|sec|)")


@dataclass(frozen=True)
class MeasuredRun:
    step_s: float
    comm_s: float | None
    # The flags of `predict` that give this run.
    options: dict[str, Any]
    gpu: str | None = None


def measured_run(given: Mapping[str, Any]) -> MeasuredRun:
    first, flags = _split(str(given["measured"]))
    if found := _TIME.fullmatch(first):
        run = MeasuredRun(float(found[1]) / (1000 if found[2] == "ms" else 1), None, {})
    elif os.path.lexists(user_path(first)):
        run = _traced(first)
    else:
        raise UsageError(f"--measured: {first!r} is neither a time nor a result. Write {EXAMPLE}.")
    if not 0 < run.step_s < 1e6:
        raise UsageError(f"--measured: {first} is not the time of a step.")
    own = run.options | flags
    if missing := [flag_of(name) for name in _NEEDED if name not in own]:
        raise UsageError(f"--measured must give that run's {listed(missing)}, as in {EXAMPLE}.")
    shared = {name: value for name, value in given.items() if value is not None}
    usual = _SETTINGS | ({"zero": 3} if "shard_size" in own else {})
    # The run may have had the prediction's value or the usual one. A guess would go unnoticed.
    differing = (name for name in usual if str(shared.get(name, usual[name])) != str(usual[name]))
    if unclear := [flag_of(name) for name in differing if name not in own]:
        raise UsageError(f"--measured must also give that run's {listed(unclear)}.")
    if len({one["framework"] for one in (shared, own) if "framework" in one}) > 1:
        raise UsageError("--measured: a run says nothing about another --framework.")
    if run.gpu and "cluster" not in own:
        own |= _cluster_of(run.gpu, str(shared.get("cluster", DEFAULT_CLUSTER)))
    # A shape alone has the defaults of its framework.
    settings = usual if shared.get("model") else {"microbatch_size": 1}
    return replace(run, options=shared | _LAYOUT | settings | own | {"measured": None})


def _cluster_of(gpu: str, predicted: str) -> dict[str, str]:
    """A cluster file is taken to describe the job's GPUs."""
    if predicted.lower() not in shipped_clusters():
        return {}
    if names := [name for name in shipped_clusters() if re.search(rf"(?i)\b{name}\b", gpu)]:
        return {"cluster": names[0]}
    raise UsageError(f"--measured: the job ran on the {gpu}. Describe that in a --cluster file.")


def _split(text: str) -> tuple[str, dict[str, str]]:
    """Takes `--tp 2`, `--tp=2` and `tp=2`, separated by spaces or commas."""
    if os.path.lexists(user_path(text)):
        return text, {}
    try:
        first, *words = shlex.split(re.sub(r",(?=\s*[a-z-]+[a-z_-]*=)", " ", text)) or [""]
    except ValueError as error:
        raise UsageError(f"--measured: {str(error).lower()}.") from None
    if first.startswith("-") or "=" in first:
        raise UsageError(f"--measured starts with the time or the result, as in {EXAMPLE}.")
    flags, name = {}, None
    for word in words:
        if word.startswith("--") or "=" in word:
            key, has_value, value = word.removeprefix("--").partition("=")
            key = choose("--measured", key.replace("_", "-"), _FLAGS).replace("-", "_")
            flags[key], name = (value, None) if has_value else ("on", key)
        elif name:
            flags[name], name = word, None
        elif word in ("s", "ms") and not flags:
            first += word
        else:
            raise UsageError(f"--measured: {word!r} follows no flag. Write {EXAMPLE}.")
    return first, flags


def _traced(path: str) -> MeasuredRun:
    import numpy as np

    from commbench.jobs.record import Job
    from commbench.jobs.role_totals import role_totals
    from commbench.jobs.roles import call_roles
    from commbench.jobs.step_times import own_step_s, typical_times
    from commbench.loading import load_results

    jobs = [one for one in load_results([user_path(path)], note) if isinstance(one, Job)]
    if not jobs:
        raise UsageError(f"--measured: {path} has no result of profile, or of imported traces.")
    if (job := jobs[-1]).world.on_cpu:
        raise UsageError(f"--measured: {job.name} ran on CPUs, and says nothing about GPUs.")
    if job.step_kind:
        raise UsageError(f"--measured: {job.name} is of an inference server, and not of training.")
    if len(jobs) > 1:
        note(f"Of {len(jobs)} jobs, --measured takes the latest: {job.path}.")
    sizes = {role: call.group.size for call, role in call_roles(job).items() if role}
    options: dict[str, Any] = {name: sizes[name] for name in ("tp", "pp", "cp") if sizes.get(name)}
    options |= {"gpus": job.world.world_size} | ({"zero": 3} if "fsdp" in sizes else {})
    # Waiting for a late rank is no property of the network.
    comm_s = sum(float(np.mean(one.exposed_transfer_s)) for one in role_totals(job)) or None
    step_s = own_step_s(job) or float(typical_times(job)["time_s"].mean())
    return MeasuredRun(
        step_s, comm_s if (comm_s or 0) < step_s else None, options, job.ranks[0].device_model
    )
