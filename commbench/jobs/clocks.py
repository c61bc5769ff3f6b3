"""How the ranks' clocks differ. Hosts can disagree by seconds, and GPUs by a short call's time."""

from collections.abc import Iterable, Mapping
from statistics import median

from commbench.core.caching import derived
from commbench.core.grouping import group_by
from commbench.jobs.matching import END_TOGETHER, ROOTED, instances, messages, messages_by_time
from commbench.jobs.record import Job

# How far aligned clocks differ as a rule.
CLOCK_ERROR_S = 50e-6
# For several ranks, the times on their own clocks of what happened at one moment.
Moment = Mapping[int, float]


@derived
def clock_offsets_s(job: Job) -> dict[int, float]:
    """What to subtract from a rank's times to get the first rank's. Only where it is known."""
    exact, rough = list[Moment](), list[Moment]()
    for one in instances(job):
        if len(one.calls) > 1 and one.first.operation not in ROOTED:
            ends = {rank: call.end_s for rank, call in one.calls.items()}
            (exact if one.first.operation in END_TOGETHER else rough).append(ends)
    rough += (
        {one.sender: one.send.end_s, one.receiver: one.receive.end_s} for one in messages(job)
    )
    hosts = group_by((info for info in job.ranks if info.host), lambda info: info.host)
    of_hosts = [_wall_clock(job, (info.rank for info in own)) for own in hosts.values()]
    # A GPU's times are converted to the host's clock, with an error of their own.
    sources = (of_hosts, exact, rough) if job.world.on_cpu else (exact, of_hosts, rough)
    by_ranks = [group_by(moments, frozenset) for moments in sources]
    offsets_s = {next(iter(job.records)): 0.0}
    while moments := _next_link(by_ranks, offsets_s):
        known = min(moments[0].keys() & offsets_s.keys())
        for rank in moments[0].keys() - offsets_s.keys():
            offsets_s[rank] = offsets_s[known] + median(one[rank] - one[known] for one in moments)
    if len(offsets_s) == 1:
        # Sends that name no peer can confirm the hosts' clocks, by ending with receives.
        by_hosts_s = dict(_wall_clock(job, job.records))
        receives = sum(
            len(call.receives_from) for one in job.records.values() for call in one.calls
        )
        if len(messages_by_time(job, by_hosts_s, CLOCK_ERROR_S)) > receives / 2:
            return by_hosts_s
    return offsets_s


def _wall_clock(job: Job, ranks: Iterable[int]) -> Moment:
    origin_s = next(iter(job.records.values())).origin_s
    return {rank: origin_s - job.records[rank].origin_s for rank in ranks}


def _next_link(
    sources: list[dict[frozenset[int], list[Moment]]], known: Mapping[int, float]
) -> list[Moment]:
    """Removes the best moments that include a rank whose offset is known."""
    for source in sources:
        if ranks := next((ranks for ranks in source if not known.keys().isdisjoint(ranks)), None):
            return source.pop(ranks)
    return []
