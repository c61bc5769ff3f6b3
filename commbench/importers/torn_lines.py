"""Repairs the hosts' names in NCCL's lines, where other output has run into them or cut them."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from commbench.core.grouping import group_by
from commbench.core.nccl_debug import DebugLine, PrintedLine

# A name that occurs no more often than this may be torn.
RARE = 2


def whole_hosts(printed: Sequence[PrintedLine]) -> dict[str, str]:
    """For each name, the name that it probably is. That is empty if it cannot be told."""
    named = [one for one in printed if one.line.host]
    counts = Counter(one.line.host for one in named)
    found = {host: host for host in counts}
    if not (rare := [one for one in named if counts[one.line.host] <= RARE]):
        return found
    by_pid = group_by({(one.pid, one.line.host) for one in named}, lambda two: two[0])
    usual = {(one.line.host, one.lead) for one in named if counts[one.line.host] > RARE}
    usual_leads = {"", *(_shape(*two) for two in usual)}
    for one in rare:
        # Ranks in containers have the same ids on all hosts.
        host, others = one.line.host, [name for _, name in by_pid[one.pid]]
        alike = [name for name in others if name.endswith(host) or host.endswith(name)]
        alike += [host[n:] for n in range(1, len(host)) if counts[host[n:]] > RARE]
        best = max(alike, key=lambda name: (counts[name], -len(name)))
        is_unclear = sum(counts[name] > RARE and name.endswith(host) for name in alike) > 1
        is_run_into = _shape(host, one.lead) not in usual_leads
        if is_unclear or (
            best == host and is_run_into and max(map(counts.__getitem__, others)) > RARE
        ):
            best = ""
        found[host] = best
    return found


def _shape(host: str, lead: str) -> str:
    """What a launcher puts before each line is the same but for its numbers."""
    return re.sub(r"[0-9\s]+", " ", lead.replace(host, "")).strip()


def with_whole_hosts(printed: Sequence[PrintedLine]) -> list[DebugLine]:
    hosts = whole_hosts(printed)
    lines = (one.line for one in printed)
    return [
        line if hosts.get(line.host, "") == line.host else replace(line, host=hosts[line.host])
        for line in lines
    ]
