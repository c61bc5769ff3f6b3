"""Picks some of a job's calls, and sums them up per rank and step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from commbench.jobs.record import Call, Job


@dataclass(frozen=True)
class Selection:
    calls: Sequence[Call]
    # Per rank and step. The bytes are those of the full buffers.
    count: float
    size_bytes: int
    # The part of those bytes that other ranks hold when the data is sharded.
    unsharded_bytes: int

    def __bool__(self) -> bool:
        return bool(self.calls)


def select(job: Job, is_wanted: Callable[[Call], object]) -> Selection:
    records = job.records.values()
    calls = [
        call for one in records for call in one.calls if call.step < job.steps and is_wanted(call)
    ]
    ranks = [call.group.size or job.world.world_size for call in calls]
    sizes = [call.size_bytes(size) or 0 for call, size in zip(calls, ranks, strict=True)]
    others = sum(size_bytes * (1 - 1 / n) for size_bytes, n in zip(sizes, ranks, strict=True))
    steps = max(len(records) * job.steps, 1)
    return Selection(calls, len(calls) / steps, round(sum(sizes) / steps), round(others / steps))
