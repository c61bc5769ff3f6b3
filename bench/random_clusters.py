"""Seeded clusters with planted faults and a few odd pairs, as logs of every pair of hosts."""

from __future__ import annotations

import random
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import combinations

from made_up_logs import nccl_log

from commbench.diagnosis.findings import diagnose
from commbench.importers.logged import Hints
from commbench.importers.logs import read_log

HEALTHY_GB_S, NOISE, ODD_SHARE = 40.0, 0.04, 0.02
# Within a host, no other job shares the links.
ALONE_GB_S, ALONE_NOISE = 400.0, 0.015


@dataclass(frozen=True)
class Cluster:
    rates_gb_s: dict[tuple[str, str], float]
    bad_hosts: set[str]
    # The hosts behind a slow uplink.
    rack: set[str]
    # Of each host's test by itself.
    alone_gb_s: dict[str, float]
    slow_alone: set[str]

    @property
    def planted(self) -> tuple[set[str], set[str], set[str]]:
        return self.bad_hosts, self.rack, self.slow_alone

    def named(self) -> tuple[set[str], set[str], set[str]]:
        """The hosts that `diagnose` calls suspects, puts behind a split, and finds slow alone."""
        when, runs = datetime(2026, 1, 1, tzinfo=UTC), []
        for pair, gb_s in self.rates_gb_s.items():
            runs += read_log(nccl_log("sendrecv", pair, gb_s, [2**30]), "a", when, Hints()).records
        for host, gb_s in self.alone_gb_s.items():
            log = nccl_log("allreduce", [host] * 2, gb_s, [2**30])
            runs += read_log(log, "a", when, Hints()).records
        findings = diagnose(runs).findings
        suspects, split, alone = (
            {host for one in findings if one.kind == kind for host in one.hosts}
            for kind in ("suspect-host", "split-network", "slow-host")
        )
        return suspects, split, alone


def random_cluster(seed: int, most_hosts: int = 32) -> Cluster:
    """An odd pair is 1.5 times as fast, slow, or healthy in spite of a fault."""
    draw = random.Random(seed)
    hosts = [f"node{number}" for number in range(draw.randint(8, most_hosts))]
    shuffled = draw.sample(hosts, len(hosts))
    bad = set(shuffled[: draw.choice([0, 0, 1, 2, len(hosts) // 4])])
    rest = shuffled[len(bad) :]
    rack = set(rest[: draw.choice([0, draw.randint(2, (len(rest) - 1) // 2)])])
    shares = {host: _slow_share(draw) if host in bad else 1.0 for host in hosts}
    rates = {
        (one, other): min(shares[one], shares[other], 0.5 if len({one, other} & rack) == 1 else 1)
        for one, other in combinations(hosts, 2)
    }
    for pair in draw.sample(list(rates), draw.randint(0, max(2, int(ODD_SHARE * len(rates))))):
        rates[pair] = draw.choice([1.5, 0.3, 1.0])
    noisy = {pair: HEALTHY_GB_S * share * draw.gauss(1, NOISE) for pair, share in rates.items()}
    slow = set(draw.sample(hosts, draw.choice([0, 0, 1, 2])))
    alone = {
        host: ALONE_GB_S * (_slow_share(draw) if host in slow else 1) * draw.gauss(1, ALONE_NOISE)
        for host in hosts
    }
    return Cluster(noisy, bad, rack, alone, slow)


def _slow_share(draw: random.Random) -> float:
    return draw.uniform(*draw.choice([(0.1, 0.55), (0.75, 0.85)]))
