"""Finds the likely causes of bad pairs: a host, or the links between two groups of hosts."""

from collections import Counter
from collections.abc import Iterator

from scipy.cluster.hierarchy import DisjointSet

from commbench.analysis.findings import Finding
from commbench.benchmarks.pairs.analysis import End
from commbench.core.text import few

SUSPECT_HOST = "suspect-host"
Ends = tuple[End, End]


def likely_causes(tested: set[Ends], bad: set[Ends]) -> Iterator[Finding]:
    left = {ends for ends in tested if ends[0].host != ends[1].host}
    groups = DisjointSet(sorted(end.host for ends in left for end in ends))
    for one, other in left - bad:
        groups.merge(one.host, other.host)
    # Good links within two sets of hosts and bad links between them suggest racks, not bad hosts.
    between = {
        ends
        for ends in left & bad
        if not groups.connected(ends[0].host, ends[1].host)
        and min(groups.subset_size(end.host) for end in ends) > 1
    }
    hosts = list(dict.fromkeys(end.host for end in sorted(_ends(between), key=lambda e: e.order)))
    if len(between) >= 4 and len(hosts) >= 4:
        roots = dict.fromkeys(groups[host] for host in hosts)
        named = (few((host for host in hosts if groups[host] == root), 6) for root in roots)
        yield Finding(
            "split-network",
            tuple(hosts),
            f"Links are good within these groups and bad between them: {'; '.join(named)}.",
            "If they are racks, look at the links between their switches, unless those were built "
            "with less bandwidth. Until then, keep each job in one group.",
        )
        left -= between
    yield from _suspects(left, bad)


def _ends(pairs: set[Ends]) -> list[End]:
    return [end for ends in pairs for end in ends]


def _suspects(left: set[Ends], bad: set[Ends]) -> Iterator[Finding]:
    """The worst host first. Its pairs are then not counted against their other endpoints."""
    while True:
        tested, faulty = (Counter(end.host for end in _ends(pairs)) for pairs in (left, left & bad))
        shares = {host: count / tested[host] for host, count in faulty.items() if count > 1}
        host = max(sorted(shares), key=lambda one: (shares[one], faulty[one]), default=None)
        # If every pair is bad, no host stands out.
        if host is None or shares[host] <= 0.5 or left <= bad:
            return
        yield Finding(
            SUSPECT_HOST,
            (host,),
            f"{host} is the likely cause: {faulty[host]} of its {tested[host]} pairs are bad.",
            "Exclude it from jobs, and check its network card, cable, switch port and PCIe link.",
        )
        left = {ends for ends in left if host not in (end.host for end in ends)}
