"""Sorts ranks' traces into jobs. A job's traces cover the same steps of different ranks."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, zip_longest

from commbench.core.grouping import group_by
from commbench.importers.traces.rank_trace import RankTrace


@dataclass(frozen=True, eq=False)
class Job:
    # By rank, in order.
    traces: dict[int, RankTrace]
    # From --ranks, for traces that do not state it.
    given_size: int | None = None

    @property
    def first(self) -> RankTrace:
        return next(iter(self.traces.values()))

    @cached_property
    def stated_size(self) -> int | None:
        sizes = (call.group_size or 0 for trace in self.traces.values() for call in trace.calls)
        return self.first.distributed.world_size or self.given_size or max(sizes, default=None)

    @cached_property
    def world_size(self) -> int:
        return max(self.stated_size or 0, max(self.traces) + 1)

    @cached_property
    def steps(self) -> int:
        """Those that every rank has."""
        return min(len(trace.steps.windows) for trace in self.traces.values())

    @cached_property
    def has_subgroups(self) -> bool:
        groups = (g for one in self.traces.values() for g in one.distributed.groups.values())
        return any(0 < len(ranks) < self.world_size for ranks in groups)


def jobs_of(traces: Iterable[RankTrace], given_size: int | None) -> list[Job]:
    """The traces in one folder belong together. Folders are joined if their ranks differ."""
    distinct = {trace.digest: trace for trace in reversed(list(traces))}
    jobs: list[dict[int, RankTrace]] = []
    for alike in group_by(reversed(distinct.values()), _signature).values():
        joined: list[dict[int, RankTrace]] = []
        for in_folder in group_by(alike, lambda trace: trace.path.parent).values():
            for part in _recordings(in_folder):
                if (rest := next((j for j in joined if not j.keys() & part), None)) is None:
                    joined.append(part)
                else:
                    rest |= part
        jobs += joined
    return [Job(dict(sorted(job.items())), given_size) for job in jobs]


def _signature(trace: RankTrace) -> Hashable:
    job = trace.recording and trace.recording.job
    return job, trace.distributed.world_size, trace.steps.first_number, trace.backend


def _recordings(traces: Sequence[RankTrace]) -> list[dict[int, RankTrace]]:
    """If a folder has several traces of a rank, the ranks' earliest go together, and so on."""
    by_rank = group_by(sorted(traces, key=lambda trace: trace.origin_s), lambda trace: trace.rank)
    unused = (rank for rank in count() if rank not in by_rank)
    numbered = {rank: own for rank, own in by_rank.items() if rank is not None}
    unnumbered = sorted(by_rank.get(None, ()), key=lambda trace: trace.path)
    numbered |= {rank: [trace] for trace, rank in zip(unnumbered, unused, strict=False)}
    return [
        {rank: trace for rank, trace in zip(numbered, row, strict=True) if trace}
        for row in zip_longest(*numbered.values())
    ]
