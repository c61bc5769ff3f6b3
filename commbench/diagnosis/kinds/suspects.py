"""Finds the likely causes of bad pairs: a host, or the links between groups of hosts.

It looks for the groups that contradict the fewest pairs, if links are good within a group and bad
between groups. A few odd pairs then change nothing. A host that is a group by itself is a suspect.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations, permutations
from statistics import median

import numpy as np

from commbench.core.grouping import group_by
from commbench.diagnosis.evidence import Evidence
from commbench.diagnosis.kind import Finding, Findings, Kind
from commbench.diagnosis.kinds.nccl_paths import setup_remedies
from commbench.diagnosis.pairs import Endpoint
from commbench.text.wording import few

SPLIT_NETWORK = Kind(
    "split-network",
    "Groups of hosts",
    20,
    "If they are racks, look at the links between their switches, unless those were built with "
    "less bandwidth. Until then, keep each job in one group.",
)
SUSPECT_HOST = Kind(
    "suspect-host",
    "Suspect hosts",
    21,
    "Exclude such a host from jobs, and check its network card, cable, switch port and PCIe link.",
)
# The fewest bad pairs that show a suspect, and a split.
LEAST_OF_HOST, LEAST_OF_SPLIT = 2, 4
ALIKE_SHARE = 0.8
_TEST_TOGETHER = (
    "First test these hosts with each other: if they are fast together, the cause is the link to "
    "their switch."
)
_TEST_AGAIN = (
    "A group of two hosts rests on a single good pair, so test that pair again. If it is slow "
    "too, both hosts are at fault."
)


@SUSPECT_HOST.in_cluster
def _likely_causes(evidence: Evidence) -> Findings:
    """One search gives both kinds."""
    tested, bad = {pair.ends for pair in evidence.pairs}, evidence.bad
    links = [(one.host, other.host, (one, other) in bad) for one, other in tested]
    links = [link for link in links if link[0] != link[1]]
    if not any(is_bad for *_, is_bad in links):
        return
    hosts = sorted(
        {host for link in links for host in link[:2]}, key=lambda host: Endpoint(host).order
    )
    group_of = _without_unlike_twos(_fit_groups(hosts, links), evidence)
    sizes = Counter(group_of.values())
    # If every pair is bad, no host stands out.
    if max(sizes.values()) == 1:
        return
    alone = {host for host in hosts if sizes[group_of[host]] == 1}
    across = [link for link in links if link[2] and group_of[link[0]] != group_of[link[1]]]
    between = [link for link in across if not alone.intersection(link[:2])]
    involved = {group_of[host] for link in between for host in link[:2]}
    met = {(one, group_of[other]) for link in links for one, other in permutations(link[:2])}
    # A host that was never tested with some group may belong to it.
    undecided = {host for host in alone if any((host, one) not in met for one in involved)}
    if len(between) >= LEAST_OF_SPLIT:
        members = (host for host in hosts if group_of[host] in involved)
        groups = list(group_by(members, group_of.__getitem__).values())
        yield _split(groups, [host for host in hosts if host in undecided])
    with_others = [link for link in links if not alone.issuperset(link[:2])]
    counts = Counter((host, link[2]) for link in with_others for host in link[:2])
    # Many pairs of ranks share the link between two hosts, which implicates neither of them.
    bad_links = {frozenset(link[:2]) for link in with_others if link[2]}
    partners = Counter(host for link in bad_links for host in link)
    suspects = [one for one in hosts if partners[one] >= LEAST_OF_HOST and one in alone]
    suspects = [one for one in suspects if one not in undecided]
    remedy = SUSPECT_HOST.remedy
    if any((one, group_of[other]) not in met for one, other in combinations(suspects, 2)):
        remedy = f"{_TEST_TOGETHER} {remedy}"
    for host in suspects:
        faulty, total = counts[host, True], counts[host, True] + counts[host, False]
        others = " with healthy hosts" if len(alone) > 1 else ""
        message = f"{host} is the likely cause: {faulty} of its {total} pairs{others} are bad."
        own_remedy = setup_remedies(evidence).get(host, remedy)
        yield SUSPECT_HOST.finding(message, hosts=[host], remedy=own_remedy)


def _fit_groups(hosts: Sequence[str], links: Sequence[tuple[str, str, bool]]) -> Mapping[str, int]:
    """Starts with one group, and moves the host that gains most until none gains."""
    index, count = {host: number for number, host in enumerate(hosts)}, len(hosts)
    votes = np.zeros((count, count), dtype=np.int32)
    for one, other, is_bad in links:
        votes[index[one], index[other]] += -1 if is_bad else 1
    votes += votes.T
    groups, everyone = np.zeros(count, dtype=int), np.arange(count)
    # For each host and group, its good pairs with that group's hosts, minus its bad ones.
    scores = np.zeros((count, count + 1), dtype=np.int32)
    scores[:, 0] = votes.sum(axis=1)
    while True:
        gains = scores.max(axis=1) - scores[everyone, groups]
        if gains[host := int(gains.argmax())] <= 0:
            return dict(zip(hosts, groups.tolist(), strict=True))
        is_empty = np.bincount(groups, minlength=count + 1) == 0
        target = int(scores[host].argmax() if scores[host].max() > 0 else is_empty.argmax())
        scores[:, groups[host]] -= votes[host]
        scores[:, target] += votes[host]
        groups[host] = target


def _without_unlike_twos(group_of: Mapping[str, int], evidence: Evidence) -> dict[str, int]:
    """Two bad hosts with one odd pair look like a rack. But a rack's hosts are equally slow."""
    shares = ((host, share.share) for pair, share in evidence.slow.values() for host in pair.hosts)
    by_host, found = group_by(shares, lambda two: two[0]), dict(group_of)
    for hosts in group_by(group_of, group_of.__getitem__).values():
        if len(hosts) == 2 and all(host in by_host for host in hosts):
            low, high = sorted(median(share for _, share in by_host[host]) for host in hosts)
            if low < ALIKE_SHARE * high:
                found[hosts[0]] = max(found.values()) + 1
    return found


def _split(groups: list[list[str]], undecided: Sequence[str]) -> Finding:
    """A single largest group is taken to be the rest of the cluster."""
    largest, second, *_ = sorted(groups, key=len, reverse=True)
    apart = [one for one in groups if one is not largest or len(largest) == len(second)]
    named = few((few(group, 8) for group in apart), 8, "; ")
    text = f"Links are good within these groups and bad between them: {named}"
    if len(apart) < len(groups):
        text += f"; and the other {len(largest)} hosts"
    if undecided:
        text += (
            f". More pairs would show whether these are in a group or faulty: {few(undecided, 8)}"
        )
    remedy = SPLIT_NETWORK.remedy
    if any(len(group) == 2 for group in apart):
        remedy = f"{_TEST_AGAIN} {remedy}"
    hosts = [host for group in apart for host in group]
    return SPLIT_NETWORK.finding(f"{text}.", hosts=hosts, remedy=remedy)
