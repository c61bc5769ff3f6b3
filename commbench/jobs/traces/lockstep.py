"""Finds kernels that communicate although nothing in one rank's trace says so.

Such a kernel waits for the other ranks. So it ends together on them, although it starts apart.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from commbench.core.grouping import group_by
from commbench.core.results import Floats
from commbench.jobs.intervals import union
from commbench.jobs.record import COMPUTE, Call, RankRecord, TracedGroup
from commbench.jobs.traces.gpu_work import GpuWork
from commbench.jobs.traces.known_kernels import only_computes, short_name
from commbench.jobs.traces.steps import Steps

EVIDENCE = "it ends together on ranks that start it apart"
LEAST_CALLS, MOST_COMPARED_RANKS = 3, 8
# The ranks start at least so far apart, in seconds and as a fraction of the kernel's time.
LEAST_GAP_S, LEAST_GAP_SHARE = 10e-6, 0.1
# Their ends differ by at most this fraction of that.
END_SHARE = 0.2


@dataclass(frozen=True, eq=False)
class OpenKernels:
    """One rank's kernels that count as compute only because nothing else is known."""

    # By name, rows of start, end, launch and step.
    runs: Mapping[str, Floats]
    # The rest of the rank's compute.
    compute: Floats
    group: TracedGroup


def open_kernels(compute: GpuWork, steps: Steps, group: TracedGroup) -> OpenKernels:
    step = steps.indices_at(compute.launched_s)
    rows = np.column_stack([compute.spans, compute.launched_s, step])
    names = [short_name(one.name) for one in compute.events]
    by_name = group_by(np.flatnonzero(step >= 0).tolist(), names.__getitem__)
    runs = {name: rows[own] for name, own in by_name.items()}
    known = [runs.pop(name)[:, :2] for name in list(runs) if only_computes(name)]
    return OpenKernels(runs, union(*known), group)


def in_lockstep(ranks: Sequence[tuple[OpenKernels, RankRecord]]) -> list[str]:
    (first, record), *others = ranks[:MOST_COMPARED_RANKS]
    offsets_s = [_clock_offset_s(record, other) for _, other in others]
    return [
        name
        for name, runs in first.runs.items()
        if any(
            _ends_together(runs, other.runs.get(name, runs[:0]), offset_s)
            for (other, _), offset_s in zip(others, offsets_s, strict=True)
        )
    ]


def _clock_offset_s(one: RankRecord, other: RankRecord) -> float:
    """From the ends of known collectives, or else from the hosts' clocks."""
    mine, theirs = (
        [call.end_s for call in record.calls if call.kernel and call.operation == "allreduce"]
        for record in (one, other)
    )
    if mine and len(mine) == len(theirs):
        return float(np.median(np.subtract(mine, theirs)))
    return other.origin_s - one.origin_s


def _ends_together(mine: Floats, theirs: Floats, clock_offset_s: float) -> bool:
    if not LEAST_CALLS <= len(mine) == len(theirs):
        return False

    def typical_s(differences_s: Floats) -> float:
        return float(np.quantile(abs(differences_s), 0.75))

    starts_s, ends_s = (mine - theirs)[:, :2].T
    offset_s = np.median(ends_s)
    gap_s, error_s = typical_s(starts_s - offset_s), typical_s(ends_s - offset_s)
    least_gap_s = max(LEAST_GAP_S, LEAST_GAP_SHARE * typical_s(mine[:, 1] - mine[:, 0]))
    if gap_s < least_gap_s or error_s > END_SHARE * gap_s:
        return False
    # A constant gap could also be compute that starts together and is slower on one rank.
    varying_s = typical_s(starts_s - np.median(starts_s))
    varies = len(mine) > 2 * LEAST_CALLS and varying_s > max(LEAST_GAP_S / 2, error_s / END_SHARE)
    return bool(varies or abs(offset_s - clock_offset_s) < END_SHARE * gap_s)


def with_calls_of(names: Collection[str], kernels: OpenKernels, record: RankRecord) -> RankRecord:
    """Moves those kernels from the record's compute to its calls."""
    if not (found := [name for name in names if name in kernels.runs]):
        return record
    added = (
        Call(start_s, end_s, launch_s, int(step), start_s, group=kernels.group, kernel=name)
        for name in found
        for start_s, end_s, launch_s, step in kernels.runs[name].tolist()
    )
    rest = (runs[:, :2] for name, runs in kernels.runs.items() if name not in found)
    record = replace(record, work=record.work | {COMPUTE: union(kernels.compute, *rest)})
    return record.with_calls(sorted([*record.calls, *added], key=lambda call: call.start_s))
