"""Repairs the hosts' names in NCCL's lines, where other output has run into them or cut them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from commbench.core.grouping import group_by
from commbench.core.nccl_debug import DebugLine, PrintedLine

# A name that occurs no more often than this may be torn.
RARE = 2


def whole_hosts(printed: Iterable[PrintedLine]) -> dict[str, str]:
    """For each name, the name that it probably is."""
    by_process = Counter((one.line.host, one.pid) for one in printed if one.line.host)
    counts = Counter[str]()
    for (host, _), count in by_process.items():
        counts[host] += count
    found = {host: host for host in counts}
    rare = {host for host, count in counts.items() if count <= RARE}
    for own in group_by(by_process, lambda two: two[1]).values():
        # Ranks in containers have the same ids on all hosts, so only a rare name is suspect.
        for host in rare.intersection(host for host, _ in own):
            alike = (one for one, _ in own if one.endswith(host) or host.endswith(one))
            found[host] = max(alike, key=lambda one: (counts[one], -len(one)))
    for host in (one for one in rare if found[one] == one):
        ends = (host[n:] for n in range(1, len(host)) if counts[host[n:]] > RARE)
        found[host] = next(ends, host)
    return found


def with_whole_hosts(printed: Sequence[PrintedLine]) -> list[DebugLine]:
    hosts = whole_hosts(printed)
    lines = (one.line for one in printed)
    return [
        line if hosts.get(line.host, "") == line.host else replace(line, host=hosts[line.host])
        for line in lines
    ]
