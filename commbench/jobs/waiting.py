"""Matches the ranks' calls, and tells each collective's transfer from the wait for its last rank.

The ranks of an all-reduce end together, so the shortest of their calls is nearest to the transfer.
That needs no common clock, and it gives one: the calls' ends show how the ranks' clocks differ.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from statistics import mean, median

import numpy as np

from commbench.core.caching import derived
from commbench.core.collectives import COLLECTIVES
from commbench.core.grouping import group_by
from commbench.core.results import Floats
from commbench.jobs.intervals import as_intervals, shares_s
from commbench.jobs.record import Call, Job

# How far aligned clocks may still differ, as a fraction of a step.
CLOCK_ERROR_SHARE = 0.1
# No rank can finish these before all have started them.
END_TOGETHER = ("allreduce", "allgather", "reduce-scatter", "alltoall", "barrier")
ROOTED = tuple(name for name, one in COLLECTIVES.items() if one.rooted)


@dataclass(frozen=True)
class CallGroup:
    # None and empty where the trace does not say.
    size: int | None
    members: Sequence[int]


@dataclass(eq=False)
class Instance:
    """One collective, with the call of each rank that was traced."""

    group: CallGroup
    calls: dict[int, Call]
    # Empty and None unless they can be told apart.
    waits_s: dict[int, float] = field(default_factory=dict)
    transfer_s: float | None = None

    @property
    def first(self) -> Call:
        return next(iter(self.calls.values()))

    @property
    def size_bytes(self) -> int | None:
        """The ranks of an all-to-all can send different amounts."""
        sizes = [call.size_bytes(self.group.size) for call in self.calls.values()]
        return None if None in sizes else round(mean(size or 0 for size in sizes))


@dataclass(frozen=True)
class Matched:
    instances: list[Instance]
    # What to subtract from a rank's times to get the first rank's. Only where it is known.
    offsets_s: dict[int, float]


@derived
def match_calls(job: Job) -> Matched:
    instances = _instances(job)
    shared = [one for one in instances if len(one.calls) > 1]
    together = [one for one in shared if one.first.operation in END_TOGETHER]
    offsets_s = _offsets_s(job, together)
    tolerance_s = CLOCK_ERROR_SHARE * float(next(iter(job.records.values())).steps_s.mean())
    together = [one for one in together if _gap_s(one, offsets_s) < tolerance_s]
    for one in together:
        least_s = min(call.time_s for call in one.calls.values())
        one.waits_s = {rank: call.time_s - least_s for rank, call in one.calls.items()}
    for own in group_by(together, lambda one: (one.group, *one.calls)).values():
        _set_transfers(own)
    for one in shared:
        if one.first.operation in ROOTED and one.calls.keys() <= offsets_s.keys():
            starts_s = {rank: call.start_s - offsets_s[rank] for rank, call in one.calls.items()}
            last_s = max(starts_s.values())
            one.waits_s = {r: min(last_s - starts_s[r], c.time_s) for r, c in one.calls.items()}
    return Matched(instances, offsets_s)


@derived
def waits_and_transfers(job: Job) -> dict[int, tuple[Floats, Floats]]:
    """For each call of each rank, the interval in which it waited for the last, and the rest."""
    instances, found = match_calls(job).instances, {}
    waits_s = {one.calls[rank]: one.waits_s[rank] for one in instances for rank in one.waits_s}
    for rank, record in job.records.items():
        calls = record.calls
        waits = as_intervals((one.start_s, one.start_s + waits_s.get(one, 0.0)) for one in calls)
        found[rank] = waits, np.column_stack([waits[:, 1], [call.end_s for call in calls]])
    return found


def _gap_s(instance: Instance, offsets_s: dict[int, float]) -> float:
    """Calls that never ran at the same time are different collectives: a trace can lose events."""
    aligned = [(call, offsets_s[r]) for r, call in instance.calls.items() if r in offsets_s]
    last_start_s = max((call.start_s - offset_s for call, offset_s in aligned), default=0.0)
    return last_start_s - min((call.end_s - offset_s for call, offset_s in aligned), default=0.0)


def _group_of(call: Call, job: Job) -> CallGroup:
    group, world_size = call.group, job.world.world_size
    size = group.size or len(group.members) or (None if job.has_subgroups else world_size)
    return CallGroup(size, range(size) if size == world_size else group.members)


def _instances(job: Job) -> list[Instance]:
    """The nth call of one kind in a step is the same collective on all ranks of its group."""
    alike: dict[tuple[CallGroup, Hashable], dict[int, list[Call]]] = defaultdict(dict)
    for rank, record in job.records.items():
        end_s = record.steps[job.steps - 1].end_s
        for call in (one for one in record.calls if one.start_s < end_s):
            group = _group_of(call, job)
            is_matched = group.members and call.step is not None
            is_matched = is_matched and call.operation in (*END_TOGETHER, *ROOTED)
            size = None if call.operation == "alltoall" else call.elements
            kind = call.group.name, call.operation, call.dtype, size
            key = group, (call.step, kind, None if is_matched else rank)
            alike[key].setdefault(rank, []).append(call)
    instances = []
    for (group, _), by_rank in alike.items():
        if len(set(map(len, by_rank.values()))) == 1:
            rows = zip(*by_rank.values(), strict=True)
            instances += [Instance(group, dict(zip(by_rank, row, strict=True))) for row in rows]
        else:
            instances += [Instance(group, {r: call}) for r, own in by_rank.items() for call in own]
    return instances


def _set_transfers(instances: Sequence[Instance]) -> None:
    """Gloo runs two collectives of a group at once. Each gets its share of the time."""
    rank = next(iter(instances[0].calls))
    windows = as_intervals(
        (one.calls[rank].start_s + one.waits_s[rank], one.calls[rank].end_s) for one in instances
    )
    for one, share_s in zip(instances, shares_s(windows), strict=True):
        one.transfer_s = float(share_s)


def _offsets_s(job: Job, together: Sequence[Instance]) -> dict[int, float]:
    offsets_s = {next(iter(job.records)): 0.0}
    left = group_by(together, lambda one: frozenset(one.calls))
    while ranks := next((ranks for ranks in left if ranks & offsets_s.keys()), None):
        instances, known = left.pop(ranks), min(ranks & offsets_s.keys())
        for rank in ranks - offsets_s.keys():
            ends_s = (one.calls[rank].end_s - one.calls[known].end_s for one in instances)
            offsets_s[rank] = offsets_s[known] + median(ends_s)
    return offsets_s
