"""Names and sentences that tables, progress and plots share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from commbench.core.collectives import BARRIER
from commbench.core.knobs import PLAIN
from commbench.core.plan import EMBEDDING_STEP, FSDP_STEP, STEP_3D, TUNE, Case
from commbench.core.results import Run
from commbench.core.text import counted, few
from commbench.core.units import KIB, format_bytes


def link_name(case: Case) -> str:
    return f"emulated {case.link} link" if case.emulated else "native link"


def chunk_title(case: Case) -> str:
    """What the cases of a sweep differ in."""
    titles = {FSDP_STEP: "group", STEP_3D: "schedule", EMBEDDING_STEP: "sharding"}
    return "cap" if case.is_ddp else titles.get(case.benchmark, "chunk")


def chunk_name(case: Case) -> str:
    if case.layers_per_group:
        return counted(case.layers_per_group, "layer")
    if case.benchmark in (STEP_3D, EMBEDDING_STEP):
        return case.sharding or case.schedule or "none"
    if case.chunking in ("default", "uneven"):
        return case.chunking
    if case.chunk_bytes is None:
        return "single" if case.is_ddp else "a share" if case.servers else "whole"
    if case.chunk_bytes == 0:
        return "0"
    # A cap that was chosen as 2.4 MiB is shown so, and not as its bytes rounded.
    cap = case.bucket_cap_mb
    if isinstance(cap, float) and case.chunk_bytes % KIB and len(megabytes(cap)) <= 5:
        return f"{megabytes(cap)} MiB"
    return format_bytes(case.chunk_bytes)


def megabytes(cap_mb: float) -> str:
    return np.format_float_positional(cap_mb, trim="-")


def type_name(case: Case) -> str:
    how = "computing in" if case.benchmark == FSDP_STEP else "autocast to"
    mixed = case.precision not in (None, "float32")
    return (case.dtype or "") + f", {how} {case.precision}" * mixed


def cap_name(case: Case) -> str:
    if case.is_strategy:
        return _choice_name(case)
    cap = case.bucket_cap_mb
    if isinstance(cap, tuple):
        return f"caps {'/'.join(map(megabytes, cap))} MiB"
    return {"default": "default buckets", "none": "single bucket"}.get(
        case.chunking, f"cap {chunk_name(case)}"
    )


def _choice_name(case: Case) -> str:
    if case.layers_per_group:
        return f"{chunk_name(case)} a group"
    if case.sharding:
        return f"sharding by {case.sharding}"
    if case.servers:
        return f"{chunk_name(case)} chunks" if case.chunk_bytes else "one chunk a server"
    if (case.interleave or 1) > 1:
        return f"{case.schedule} ({case.interleave} stages a rank)"
    return case.schedule or "no pipeline"


def layout_names(case: Case) -> list[str]:
    """How a strategy splits its step, but for the choice that a sweep varies."""
    names = {
        "zero": f"ZeRO-{case.zero}",
        "shard_size": f"sharded in groups of {case.shard_size}",
        "offload": "CPU offload",
        "tp": f"tp {case.tp}" * (case.tp != 1),
        "pp": f"pp {case.pp}" * case.is_pipelined,
        "microbatches": f"{case.microbatches} microbatches" * (case.microbatches != 1),
        "sequence_parallel": "sequence parallel",
        "recompute": "recomputation" * (case.recompute != "none"),
        "servers": counted(case.servers or 0, "server"),
        "host_sum": "summed within hosts",
        "tables": f"{case.tables} tables of {case.rows} x {case.dim}",
        "lookups": counted(case.lookups or 0, "lookup"),
        "forward_only": "forward only",
    }
    return [name for key, name in names.items() if name and getattr(case, key)]


def knob_names(case: Case) -> list[str]:
    """The settings of a training step that are not the plain ones."""
    names = {
        "accumulate": f"{case.accumulate} passes a step",
        "compress": f"{case.compress} compression",
        "optimizer": "sgd and momentum" if case.optimizer == "momentum" else str(case.optimizer),
        "bucket_view": "bucket views",
        "static_graph": "static graph",
        "find_unused": "search for unused parameters",
    }
    unusual = (name for key, name in names.items() if getattr(case, key) not in (None, PLAIN[key]))
    return [*layout_names(case), *unusual]


def batch_name(case: Case) -> str:
    shape = f"{case.batch} x {case.seq} tokens" if case.seq else f"batch {case.batch}"
    is_split = (case.tp or 1) > 1 or case.is_pipelined
    return f"{shape} a {'replica' if is_split else 'rank'}"


def groups_name(case: Case) -> str | None:
    if case.group_size is None or case.between:
        return None
    kind = "" if (case.groups or "0").isdecimal() else f"{case.groups} "
    return f"{kind}groups of {case.group_size}"


def placement_name(case: Case) -> str | None:
    return None if case.in_place is None else "in place" if case.in_place else "out of place"


def settings_name(case: Case, subject: str | None = None) -> str:
    """All that a sweep over sizes and chunks holds fixed."""
    settings: list[str | None]
    if case.is_step:
        gradients = (
            f"{format_bytes(case.size_bytes)} of {'weights' if case.tables else 'gradients'}"
        )
        settings = [case.model, gradients, batch_name(case), type_name(case), *knob_names(case)]
    else:
        root = None if case.root is None else f"root {case.root}"
        algo = None if case.algo == "native" else case.algo
        work = case.compute and f"compute {case.compute}"
        settings = [case.dtype, case.op, root, algo, case.mode, groups_name(case), work]
        settings.append(placement_name(case))
    listed = ", ".join(filter(None, settings))
    return f"{subject or case.benchmark} on the {link_name(case)}: {listed}"


def env_name(env: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={text}" if text else f"{name} unset" for name, text in env.items())


def group_name(cases: Sequence[Case]) -> str:
    first = cases[0]
    subject = first.model or (format_bytes(first.size_bytes) if first.size_bytes else BARRIER)
    sweep = (
        f", {counted(len({one.chunk for one in cases}), 'cap' if first.is_ddp else 'chunk size')}"
    )
    if first.is_strategy:
        sweep = f", {counted(len(cases), 'case')}"
    return (
        subject
        + (sweep if len(cases) > 1 and first.benchmark != TUNE else "")
        + (f", round {first.pair_round + 1}" if first.pair_round is not None else "")
        + f", {first.link}" * first.emulated
    )


def _imported_header(run: Run, label: str) -> list[str]:
    hosts = (
        f"{counted(len(run.hosts), 'host')} ({few(run.hosts)})" if run.hosts else "unnamed hosts"
    )
    versions = "".join(f", {name} {version}" for name, version in run.ranks[0].versions.items())
    models = few([rank.device_model for rank in run.ranks if rank.device_model])
    return [
        f"Run {run.run_id}{label}, imported from {run.log}",
        f"{counted(len(run.ranks), 'rank')} on {hosts}, backend {run.world.backend}{versions}",
        f"Device {run.world.device}" + f" ({models})" * bool(models),
    ]


def run_header(run: Run) -> list[str]:
    ranks, hosts, backend = run.ranks, run.hosts, run.world.backend
    label = f' "{run.label}"' if run.label else ""
    if run.is_imported:
        return _imported_header(run, label)
    interfaces = few([rank.interface or f"left to {backend.upper()}" for rank in ranks])
    library = few([rank.versions.get(backend, "") for rank in ranks])
    suite = f", suite {run.suite}" if run.suite else ""
    launcher = (
        f"started by {run.world.launcher}, " if run.world.launcher not in (None, "env") else ""
    )
    return [
        f"Run {run.run_id}{label}, {run.started_at:%Y-%m-%d %H:%M} UTC{suite}",
        f"{counted(len(ranks), 'rank')} on {counted(len(hosts), 'host')} ({few(hosts)}), {launcher}"
        f"backend {backend}{f' ({library})' if library else ''}, interface {interfaces}, "
        f"torch {few([rank.versions.get('torch', 'unknown') for rank in ranks])}",
        f"Device {run.world.device} ({few([rank.device_name for rank in ranks])}), "
        f"{counted(run.world.threads, 'thread')} a rank, {_placement(run)}"
        + f", {run.sampling.launches} launches"
        * (run.sampling.launches > 1),
        *([f"With {env_name(run.env)}"] if run.env else []),
    ]


def _placement(run: Run) -> str:
    if not run.world.pin:
        return "not pinned"
    shares = [rank.cores or () for rank in run.ranks]
    policy = few([rank.scheduler or "unknown policy" for rank in run.ranks])
    taken = {(rank.host, core) for rank in run.ranks for core in rank.cores or ()}
    if len(taken) < sum(map(len, shares)):
        return f"cores shared, {policy}"
    if all(len(share) == 1 for share in shares):
        return f"pinned to cores {few([str(share[0]) for share in shares], 8)}, {policy}"
    return f"pinned to {few([str(len(share)) for share in shares])} cores each, {policy}"


def run_troubles(run: Run) -> list[str]:
    """What a reader must not miss: wrong, failed and missing cases."""
    counts = Counter(status for _, status in {(one.case, one.status) for one in run.results})
    troubles = []
    if counts["wrong"]:
        troubles.append(f"{counted(counts['wrong'], 'case')} gave a WRONG result.")
    if counts["failed"]:
        noun = "test" if run.is_imported else "case"
        troubles.append(f"{counted(counts['failed'], noun)} failed.")
    if counts["skipped"]:
        skipped = f"{counted(counts['skipped'], 'case')} skipped."
        troubles.append("Some lines were left out." if run.is_imported else skipped)
    if run.outcome != "complete" and not run.is_imported:
        ending = {
            "failed": "failed",
            "interrupted": "was interrupted",
            "unfinished": "is still going or was killed,",
        }[run.outcome]
        finished = len(run.finished_cases - {one.case for one in run.results if one.predicted_only})
        count = f"{finished} of {counted(run.planned_cases, 'case')}"
        if any(one.case.benchmark == TUNE for one in run.results):
            # It picks its cases as it goes.
            count = counted(finished, "case")
        if run.sampling.launches > 1 and run.results:
            count = f"reaching launch {run.results[-1].launch + 1} of {run.sampling.launches}"
        troubles.append(f"It {ending} after {count}.")
        # A case that failed shows the reason itself.
        if run.outcome_reason and not counts["failed"]:
            troubles.append(run.outcome_reason)
    return [f"{run.log or f'Run {run.run_id}'}: {' '.join(troubles)}"] if troubles else []
