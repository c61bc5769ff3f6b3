"""Sorts ranks' traces into jobs. A job's traces cover the same steps of different ranks."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import combinations, count

from commbench.core.grouping import group_by
from commbench.jobs.traces.rank_trace import RankTrace
from commbench.jobs.traces.together import doubt


def joined_traces(
    traces: Iterable[RankTrace], note: Callable[[str], None]
) -> Iterator[dict[int, RankTrace]]:
    """Each job's traces by rank, in order."""
    distinct = {trace.digest: trace for trace in reversed(list(traces))}
    for alike in group_by(reversed(distinct.values()), _signature).values():
        parts = _parts(alike)
        apart = ((a, b) for a, b in combinations(parts, 2) if _ranks(a).isdisjoint(_ranks(b)))
        is_distributed = any(
            one.record.calls or (one.distributed.world_size or 1) > 1 for one in alike
        )
        if is_distributed and (two := next(apart, None)):
            note(
                f"{two[0][0].path} and {two[1][0].path} are imported as different jobs, because "
                "neither their clocks nor their collectives show that they ran together."
            )
        yield from map(_numbered, parts)


def _signature(trace: RankTrace) -> Hashable:
    job = trace.recording and trace.recording.job
    return job, trace.distributed.world_size, trace.first_step, trace.gpu is None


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
    return sorted(parts, key=lambda part: part[0].record.origin_s)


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
