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

    def __bool__(self) -> bool:
        return bool(self.calls)


def select(job: Job, is_wanted: Callable[[Call], object]) -> Selection:
    records = job.records.values()
    calls = [
        call for one in records for call in one.calls if call.step < job.steps and is_wanted(call)
    ]
    sizes = (call.size_bytes(call.group.size or job.world.world_size) or 0 for call in calls)
    steps = len(records) * job.steps
    return Selection(calls, len(calls) / max(steps, 1), round(sum(sizes) / max(steps, 1)))
