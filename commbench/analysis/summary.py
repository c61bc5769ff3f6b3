"""One row of figures a case, derived from the raw samples."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from commbench.analysis.arrival import arrival
from commbench.analysis.by_group import reported_sweeps
from commbench.analysis.choice import Choice, choose_chunk
from commbench.analysis.launches import case_time
from commbench.analysis.overlap import (
    WIDE_OVERLAP_INTERVAL,
    exposed_by_round,
    overlap_by_round,
    slowest,
    timeline_overlap,
)
from commbench.analysis.statistics import median
from commbench.benchmarks.three_d.summary import bubble_by_round, idle_by_round
from commbench.core.knobs import awaits_each_bucket
from commbench.core.plan import TUNE, Case
from commbench.core.results import PIPELINE_PHASES, SILENT, CaseResult, Run

PHASES = ("forward_s", "backward_s", "optimizer_s")


@dataclass(frozen=True, kw_only=True)
class Summary:
    """The keys of `--format json`, in order. docs/results.md says what each means."""

    benchmark: str
    run_id: str
    label: str | None
    source: str
    started_at: str
    run_outcome: str
    suite: str | None
    log: str | None
    launcher: str | None
    backend: str
    device: str
    world_size: int
    hosts: int | None
    pin: bool | None
    threads: int | None
    env: dict[str, str] | None
    groups: str | None
    group_size: int | None
    group_index: int | None
    group_ranks: tuple[int, ...] | None
    group_hosts: tuple[str, ...] | None
    between: str | None
    pair_round: int | None
    link: str
    emulated: bool
    dtype: str | None
    op: str | None
    root: int | None
    algo: str
    mode: str
    ops_per_sample: int
    statistic: str
    size_bytes: int
    requested_bytes: int | None
    chunking: str
    chunk_bytes: int | None
    chunks: int | None
    status: str
    reason: str | None
    steal_share: float | None
    launches: int = 0
    samples: int = 0
    time_s: float | None = None
    time_lo_s: float | None = None
    time_hi_s: float | None = None
    predicted_s: float | None = None
    algbw_gb_s: float | None = None
    busbw_gb_s: float | None = None
    expect_bit_s: int | None
    expect_share: float | None = None
    skew_s: float | None = None
    transfer_s: float | None = None
    late_rank: int | None = None
    late_s: float | None = None
    model: str | None
    params: int | None
    batch: int | None
    seq: int | None
    precision: str | None
    optimizer: str | None
    accumulate: int | None
    compress: str | None
    bucket_view: bool | None
    static_graph: bool | None
    find_unused: bool | None
    global_batch: int | None
    layers_per_group: int | None
    zero: int | None
    shard_size: int | None
    offload: bool | None
    recompute: str | None
    tp: int | None
    pp: int | None
    dp: int | None
    schedule: str | None
    interleave: int | None
    microbatches: int | None
    sequence_parallel: bool | None
    servers: int | None
    host_sum: bool | None
    sharding: str | None
    tables: int | None
    rows: int | None
    dim: int | None
    lookups: int | None
    forward_only: bool | None
    bucket_cap_mb: float | tuple[float, ...] | None
    buckets: int | None
    bucket_bytes: tuple[int, ...] | None
    wire_bytes: int | None
    sent_bytes: int | None = None
    sent_by_collective: dict[str, int] | None = None
    calls_by_collective: dict[str, int] | None = None
    peak_memory_bytes: int | None = None
    bubble_s: float | None = None
    bubble: float | None = None
    bubble_lo: float | None = None
    bubble_hi: float | None = None
    bubble_theory: float | None
    forward_s: float | None = None
    backward_s: float | None = None
    optimizer_s: float | None = None
    samples_per_s: float | None = None
    broadcast_s: float | None = None
    compute: str | None
    compute_flop: float | None
    compute_s: float | None = None
    comm_s: float | None = None
    exposed_s: float | None = None
    overlap: float | None = None
    overlap_lo: float | None = None
    overlap_hi: float | None = None
    overlap_uncertain: bool | None = None
    timeline_overlap: float | None = None
    absent: dict[str, str] | None = None
    best: bool | None = None
    ties_best: bool | None = None
    gain: float | None = None
    gain_lo: float | None = None
    gain_hi: float | None = None
    recommended: bool | None = None
    compute_loss: float | None
    transfer_slowdown: float | None
    in_place: bool | None
    checked: bool | None


SUMMARY_KEYS = tuple(field.name for field in fields(Summary))
_KEYS = frozenset(SUMMARY_KEYS)
_SUMMARIZED: WeakKeyDictionary[Run, list[Summary]] = WeakKeyDictionary()


def summary_rows(runs: Iterable[Run]) -> list[dict[str, Any]]:
    return [dict(vars(row)) for run in runs for row in summarize_run(run)]


def summarize_run(run: Run) -> list[Summary]:
    """A run never changes, and its tables, plots and findings all ask for this."""
    if run not in _SUMMARIZED:
        sweeps = reported_sweeps(run)
        _SUMMARIZED[run] = [row for sweep in sweeps for row in summarize_sweep(run, sweep)]
    return _SUMMARIZED[run]


def summarize_sweep(run: Run, sweep: Sequence[CaseResult]) -> list[Summary]:
    choice = choose_chunk(sweep)
    rows = []
    for result in sweep:
        keys = _settings(run, result)
        # A wrong result's times stay in the file, but are never shown as if they counted.
        if result.has_times:
            keys |= _times(run, result) | _overlap(run, result) | _standing(result, choice)
            keys |= _arrival(result, keys["group_ranks"]) | _expected(run, result, keys)
            keys |= _accounts(result) | {"absent": _absent(run, result.case) or None}
        if result.case.benchmark == TUNE:
            keys["recommended"] = choice is not None and result is choice.recommended
        rows.append(Summary(**keys))
    return rows


def _settings(run: Run, result: CaseResult) -> dict[str, Any]:
    case, buckets = result.case, result.facts.bucket_bytes
    stored = vars(case) | vars(run.world) | vars(result.facts)
    group = None if case.group_index is None else tuple(run.groups_of(case)[case.group_index])
    chunked = not case.is_step and case.size_bytes
    return {
        **{key: value for key, value in stored.items() if key in _KEYS},
        **({"pin": None, "threads": None} if run.is_imported else {}),
        "log": run.log,
        "checked": result.facts.checked if run.is_imported else bool(result.samples),
        "run_id": run.run_id,
        "label": run.label,
        "source": run.source_of(result),
        "started_at": run.started_at.isoformat(timespec="seconds"),
        "run_outcome": run.outcome,
        "statistic": run.statistic,
        "hosts": len(run.hosts) or None,
        "emulated": case.emulated,
        "chunks": math.ceil(case.size_bytes / case.nominal_chunk_bytes) if chunked else None,
        "suite": run.suite,
        "env": run.env or None,
        "group_ranks": group,
        "group_hosts": group and tuple(dict.fromkeys(run.ranks[rank].host for rank in group)),
        "expect_bit_s": run.expect_bit_s,
        "status": result.status,
        "reason": result.reason,
        "global_batch": case.global_batch(run.world.world_size),
        "dp": case.replicas(run.world.world_size) if case.is_step else None,
        "bubble_theory": case.ideal_bubble,
        "bucket_cap_mb": case.bucket_cap_mb,
        "buckets": len(buckets) if buckets else None,
    }


def _times(run: Run, result: CaseResult) -> dict[str, Any]:
    case, samples, ranks = result.case, result.samples, run.world.world_size
    rounds = samples["time_s"].shape[1] if samples else 0
    time = case_time(result)
    keys: dict[str, Any] = {
        "samples": rounds,
        "launches": len(result.launch_rounds) or 1,
        "time_s": time.value,
        "time_lo_s": time.lo,
        "time_hi_s": time.hi,
    }
    if case.size_bytes and not case.measures_overlap and not case.is_step:
        # With compute in the time, size over time would be no bandwidth.
        keys["algbw_gb_s"] = case.size_bytes / time.value / 1e9
        if ranks > 1:
            keys["busbw_gb_s"] = keys["algbw_gb_s"] * case.bus_factor(ranks)
    if global_batch := case.global_batch(ranks):
        keys["samples_per_s"] = global_batch / time.value
    if case.is_pipelined:
        bubble = median(bubble_by_round(samples))
        keys |= {"bubble": bubble.value, "bubble_lo": bubble.lo, "bubble_hi": bubble.hi}
        # With communication off, so that it and exposed_s hold no wait twice.
        silent = {name: samples[SILENT + name] for name in PIPELINE_PHASES}
        keys["bubble_s"] = float(np.median(idle_by_round(silent)))
    # The phases are those of each round's slowest rank, so that they belong to the time shown.
    for phase in PHASES:
        if phase in samples:
            slowest_ranks = samples["time_s"].argmax(axis=0), np.arange(rounds)
            keys[phase] = float(np.median(samples[phase][slowest_ranks]))
    for name in ("compute_s", "comm_s", "broadcast_s"):
        if name in samples:
            keys[name] = float(np.median(slowest(samples, name)))
    return keys


def _overlap(run: Run, result: CaseResult) -> dict[str, Any]:
    # A single rank has no communication to hide.
    if not result.case.measures_exposure or run.world.world_size == 1:
        return {}
    exposed = {"exposed_s": float(np.median(exposed_by_round(result.samples)))}
    if not result.case.measures_overlap:
        return exposed
    # Where the backward pass waits for each bucket, its spans would pass for overlap.
    blocked = awaits_each_bucket(result.case.compress, run.world.backend)
    overlap = median(overlap_by_round(result.samples))
    return exposed | {
        "overlap": overlap.value,
        "overlap_lo": overlap.lo,
        "overlap_hi": overlap.hi,
        "overlap_uncertain": bool(overlap.width > WIDE_OVERLAP_INTERVAL),
        "timeline_overlap": None if blocked else timeline_overlap(result.timelines),
    }


def _accounts(result: CaseResult) -> dict[str, Any]:
    memory_bytes, traffic = result.facts.memory_bytes, result.facts.traffic
    keys: dict[str, Any] = {"peak_memory_bytes": max(memory_bytes or (), default=None)}
    if traffic is None:
        return keys
    return keys | {
        "sent_bytes": sum(one.sent_bytes for one in traffic),
        "sent_by_collective": {one.collective: one.sent_bytes for one in traffic},
        "calls_by_collective": {one.collective: one.calls for one in traffic},
    }


def _absent(run: Run, case: Case) -> dict[str, str]:
    """Why a strategy lacks figures that a DDP step has."""
    if not case.is_strategy:
        return {}
    reasons = {"timeline_overlap": "its transfers are not timed one by one"}
    if run.world.world_size == 1:
        reasons |= dict.fromkeys(("exposed_s", "overlap"), "a single rank sends nothing")
    if case.is_pipelined:
        reasons |= dict.fromkeys(
            ("comm_s", "overlap"),
            "a pipeline's stages send in turn, so no one rank's transfers are what it could hide",
        )
    if case.servers:
        reasons |= dict.fromkeys(PHASES, "servers update while workers are in the backward pass")
    return reasons


def _arrival(result: CaseResult, group_ranks: Sequence[int] | None) -> dict[str, Any]:
    if (found := arrival(result)) is None:
        return {}
    row = found.late_row
    return {
        "skew_s": found.skew_s,
        # With compute in the time, what is left of it is no transfer.
        "transfer_s": None if result.case.measures_overlap else found.transfer_s,
        "late_rank": group_ranks[row] if group_ranks and row is not None else row,
        "late_s": found.late_s,
    }


def _expected(run: Run, result: CaseResult, keys: dict[str, Any]) -> dict[str, Any]:
    """Bus bandwidth over the expected rate. Beside compute, that of the transfers alone."""
    case, ranks = result.case, run.world.world_size
    transfer_s = keys.get("comm_s" if case.measures_overlap or case.is_step else "time_s")
    sent_bytes = result.facts.wire_bytes or case.size_bytes
    if not (run.expect_bit_s and transfer_s and sent_bytes and ranks > 1) or case.is_strategy:
        return {}
    return {"expect_share": 8 * sent_bytes * case.bus_factor(ranks) / transfer_s / run.expect_bit_s}


def _standing(result: CaseResult, choice: Choice | None) -> dict[str, Any]:
    if choice is None or len(choice.candidates) < 2:
        return {}
    keys: dict[str, Any] = {"best": result is choice.best, "ties_best": result in choice.ties}
    if result is choice.best and choice.gain is not None:
        keys |= {"gain": choice.gain.value, "gain_lo": choice.gain.lo, "gain_hi": choice.gain.hi}
    return keys
