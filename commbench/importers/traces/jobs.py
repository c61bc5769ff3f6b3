"""Sorts ranks' traces into jobs. A job's traces cover the same steps of different ranks."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, count

from commbench.core.grouping import group_by
from commbench.importers.traces.rank_trace import RankTrace
from commbench.importers.traces.together import doubt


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


def jobs_of(
    traces: Iterable[RankTrace],
    given_size: int | None,
    note: Callable[[str], None] = lambda text: None,
) -> list[Job]:
    distinct = {trace.digest: trace for trace in reversed(list(traces))}
    jobs: list[Job] = []
    for alike in group_by(reversed(distinct.values()), _signature).values():
        parts = _parts(alike)
        apart = ((a, b) for a, b in combinations(parts, 2) if _ranks(a).isdisjoint(_ranks(b)))
        is_distributed = any(one.calls or (one.distributed.world_size or 1) > 1 for one in alike)
        if is_distributed and (two := next(apart, None)):
            note(
                f"{two[0][0].path} and {two[1][0].path} are imported as different jobs, because "
                "neither their clocks nor their collectives show that they ran together."
            )
        jobs += (Job(_numbered(part), given_size) for part in parts)
    return jobs


def _signature(trace: RankTrace) -> Hashable:
    job = trace.recording and trace.recording.job
    return job, trace.distributed.world_size, trace.steps.first_number, trace.backend


def _parts(traces: Sequence[RankTrace]) -> list[list[RankTrace]]:
    """Rank by rank, each trace joins the job for which the evidence is best."""
    parts: list[list[RankTrace]] = []
    ordered = sorted(traces, key=lambda one: (one.rank is None, one.rank or 0, one.path))
    for own in group_by(ordered, lambda one: one if one.rank is None else one.rank).values():
        doubts = {
            (index, number): found
            for index, trace in enumerate(own)
            for number, part in enumerate(parts)
            if (found := doubt(trace, _nearest(trace, part))) is not None
        }
        joining: dict[int, int] = {}
        for index, number in sorted(doubts, key=doubts.__getitem__):
            if index not in joining and number not in joining.values():
                joining[index] = number
                parts[number].append(own[index])
        parts += [[trace] for index, trace in enumerate(own) if index not in joining]
    return sorted(parts, key=lambda part: part[0].origin_s)


def _nearest(trace: RankTrace, part: Sequence[RankTrace]) -> RankTrace:
    """Ranks on one host have one clock."""
    return next((one for one in reversed(part) if one.host == trace.host), part[0])


def _ranks(part: Sequence[RankTrace]) -> set[int]:
    return {trace.rank for trace in part if trace.rank is not None}


def _numbered(part: Sequence[RankTrace]) -> dict[int, RankTrace]:
    taken = _ranks(part)
    unused = (rank for rank in count() if rank not in taken)
    by_rank = {next(unused) if trace.rank is None else trace.rank: trace for trace in part}
    return dict(sorted(by_rank.items()))
