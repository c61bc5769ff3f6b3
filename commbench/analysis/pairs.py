"""Gathers results between two hosts or two ranks, and holds each pair against the others."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from commbench.analysis.summary import Summary, summarize_run
from commbench.spec.collectives import BARRIER, PAIRS
from commbench.spec.pairing import LATENCY_BYTES, RANKS
from commbench.spec.results import Run
from commbench.spec.units import KIB

# Healthy pairs of one cluster lie within a fifth of each other; a lost lane or rail halves a link.
SLOW_SHARE = 0.7
# Smaller messages say little of bandwidth.
LEAST_JUDGED_BYTES = 256 * KIB
# Among so few pairs, a bad host is in half of them or more.
FEW_PAIRS = 6


@dataclass(frozen=True)
class End:
    host: str
    # Set where ranks are paired, and not hosts.
    rank: int | None = None

    @property
    def name(self) -> str:
        return self.host if self.rank is None else f"rank {self.rank} ({self.host})"

    @property
    def order(self) -> tuple[int, str]:
        """node2 comes before node10."""
        return self.rank or 0, re.sub("[0-9]+", lambda digits: digits[0].zfill(20), self.host)


@dataclass(frozen=True, eq=False)
class Pair:
    """One test between two ends, in the latest run that has it."""

    ends: tuple[End, End]
    run: Run
    rows: list[Summary] = field(default_factory=list)

    @property
    def name(self) -> str:
        return " and ".join(end.name for end in self.ends)

    @property
    def hosts(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(end.host for end in self.ends))

    @property
    def failure(self) -> str | None:
        return next((row.reason for row in self.rows if row.status == "failed"), None)

    @property
    def latency(self) -> Summary | None:
        small = (row for row in self.rows if row.time_s and row.size_bytes <= LATENCY_BYTES)
        return min(small, key=lambda row: row.size_bytes, default=None)

    @property
    def latency_s(self) -> float | None:
        return self.latency.time_s if self.latency else None

    @property
    def largest(self) -> list[Summary]:
        """The rows that say what its bandwidth is: down to a quarter of its largest size."""
        timed = [row for row in self.rows if row.busbw_gb_s and row.size_bytes > LATENCY_BYTES]
        most = max((row.size_bytes for row in timed), default=0)
        return [row for row in timed if 4 * row.size_bytes >= most]

    @property
    def busbw_gb_s(self) -> float | None:
        rates = [row.busbw_gb_s or 0 for row in self.largest]
        return float(np.median(rates)) if rates else None


@dataclass(frozen=True)
class Shortfall:
    share: float
    # What it is a share of: the rate of --expect, or the other pairs'.
    usual_gb_s: float
    is_expected: bool


@dataclass(frozen=True, eq=False)
class PairSet:
    """The pairs of one cluster that ran one test."""

    pairs: Sequence[Pair]

    @property
    def first(self) -> Summary:
        return self.pairs[0].rows[0]

    @cached_property
    def ends(self) -> list[End]:
        return sorted({end for pair in self.pairs for end in pair.ends}, key=lambda end: end.order)

    @cached_property
    def shortfalls(self) -> dict[Pair, Shortfall]:
        """Of the slow pairs."""
        alike: dict[Hashable, list[float]] = defaultdict(list)
        for pair in self.pairs:
            for row in pair.rows:
                alike[_point(pair, row)] += filter(None, [row.busbw_gb_s])
        usual = {point: _usual(rates) for point, rates in alike.items() if len(rates) > 1}
        found = {}
        for pair in self.pairs:
            rows = [row for row in pair.largest if row.size_bytes >= LEAST_JUDGED_BYTES]
            peers = [(row, usual[key]) for row in rows if (key := _point(pair, row)) in usual]
            expected = [(row, row.expect_bit_s / 8e9) for row in rows if row.expect_bit_s]
            if shortfall := _shortfall(expected, True) or (
                not shares_cores(pair) and _shortfall(peers, False)
            ):
                found[pair] = shortfall
        return found


def shares_cores(pair: Pair) -> bool:
    """Then its speed over loopback is that of the scheduler."""
    run = pair.run
    if len(pair.hosts) > 1 or run.world.device != "cpu" or pair.rows[0].emulated:
        return False
    cores = [core for one in run.ranks if one.host in pair.hosts for core in one.cores or ()]
    return not run.world.pin or len(set(cores)) < len(cores)


def _point(pair: Pair, row: Summary) -> Hashable:
    return len(pair.hosts), row.size_bytes, row.dtype, row.op, row.in_place


def _usual(rates: Sequence[float]) -> float:
    """What a healthy pair reaches, even if half of the pairs are not."""
    return max(rates) if len(rates) <= FEW_PAIRS else float(np.quantile(rates, 0.75))


def _shortfall(rows: Sequence[tuple[Summary, float]], is_expected: bool) -> Shortfall | None:
    if not rows:
        return None
    shares = np.array([(row.busbw_gb_s or 0) / usual for row, usual in rows])
    # At the quick end of its interval, so that noise accuses no pair.
    doubts = [(row.time_s or 0) / (row.time_lo_s or row.time_s or 1) for row, _ in rows]
    if np.median(shares * doubts) >= SLOW_SHARE:
        return None
    usual_gb_s = float(np.median([usual for _, usual in rows]))
    return Shortfall(float(np.median(shares)), usual_gb_s, is_expected)


def pair_sets(runs: Iterable[Run]) -> list[PairSet]:
    by_test: dict[Hashable, dict[tuple[End, End], Pair]] = defaultdict(dict)
    for run in sorted(runs, key=lambda run: run.started_at):
        for (test, ends), pair in pairs_of(run).items():
            by_test[test][ends] = pair
    return [PairSet(part) for pairs in by_test.values() for part in clusters(list(pairs.values()))]


def pairs_of(run: Run) -> dict[tuple[Hashable, tuple[End, End]], Pair]:
    found: dict[tuple[Hashable, tuple[End, End]], Pair] = {}
    has_pairs = run.has_pairs
    for row in summarize_run(run) if has_pairs or len(run.hosts) == 2 else ():
        if row.benchmark == PAIRS:
            by_rank = row.between == RANKS
            ends = [End(run.ranks[n].host, n if by_rank else None) for n in row.group_ranks or ()]
        elif row.model or row.compute or row.groups or row.chunk_bytes or row.benchmark == BARRIER:
            continue
        else:
            ends = list(map(End, run.hosts))
        first, second = sorted(ends, key=lambda end: end.order)
        test = (
            *(row.benchmark, row.between, row.link, row.backend, row.device, row.algo),
            *(row.statistic, row.group_size or row.world_size, tuple(run.env.items())),
            # Rank 1 of one job is not rank 1 of another.
            tuple(rank.host for rank in run.ranks) if row.between == RANKS else None,
            None if has_pairs else row.mode,
        )
        found.setdefault((test, (first, second)), Pair((first, second), run)).rows.append(row)
    return found


def clusters(pairs: Sequence[Pair]) -> Iterator[list[Pair]]:
    """Hosts that were never paired, even through others, may be of different clusters.

    But a single round of tests pairs each host once, so lone pairs of like devices stay together.
    """
    linked = DisjointSet(host for pair in pairs for host in pair.hosts)
    for pair in pairs:
        linked.merge(pair.hosts[0], pair.hosts[-1])
    parts: dict[Hashable, list[Pair]] = defaultdict(list)
    for pair in sorted(pairs, key=lambda pair: [end.order for end in pair.ends]):
        is_lone = linked.subset_size(pair.hosts[0]) == len(pair.hosts) == 2
        # Hosts of one cluster differ only in their numbers.
        family = pair.run.ranks[0].device_model, re.sub("[0-9]+$", "", pair.hosts[0])
        parts[family if is_lone else linked[pair.hosts[0]]].append(pair)
    return iter(parts.values())
