"""Collects the results between two hosts or two ranks, and compares each pair with the others."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache, reduce
from operator import mul
from statistics import median

import numpy as np

from commbench.analysis.summary import rows_of_kind
from commbench.benchmarks.collectives.summary import CollectiveSummary
from commbench.benchmarks.pairs.spec import LATENCY_BYTES, RANKS, PairCase
from commbench.core.caching import derived
from commbench.core.case import Case
from commbench.core.collectives import COLLECTIVES
from commbench.core.grouping import group_by
from commbench.core.results import SAME_MOMENT, CaseResult, Run
from commbench.core.units import KIB
from commbench.diagnosis.scatter import DEFAULT_TOLERANCE, Tolerance, slow_in_pairs
from commbench.diagnosis.two_hosts import expected_busbw_gb_s, least_share
from commbench.host.topology import host_family

SLOW_SHARE = Tolerance.slow_share
# Smaller messages are dominated by latency.
LEAST_JUDGED_BYTES = 256 * KIB
# With this few pairs, a bad host is in half of them or more.
FEW_PAIRS = 6
# Fewer hosts than this that are faster than the rest do not make the rest slow.
LEAST_HEALTHY_SHARE = 0.25


@dataclass(frozen=True)
class Endpoint:
    host: str
    # Set where ranks are paired, and not hosts.
    rank: int | None = None

    @property
    def name(self) -> str:
        return self.host if self.rank is None else f"rank {self.rank} ({self.host})"

    @cached_property
    def order(self) -> tuple[int, str]:
        """node2 comes before node10."""
        return self.rank or 0, re.sub("[0-9]+", lambda digits: digits[0].zfill(20), self.host)


Ends = tuple[Endpoint, Endpoint]


@dataclass(frozen=True, eq=False)
class Pair:
    """One test between two endpoints, from the latest run that has it."""

    ends: Ends
    run: Run
    rows: list[CollectiveSummary] = field(default_factory=list)
    # The other runs from the same log, and the earlier tests that this one replaces.
    repeats: list[Run] = field(default_factory=list)
    earlier: list[Pair] = field(default_factory=list)

    @property
    def name(self) -> str:
        return " and ".join(end.name for end in self.ends)

    @property
    def between(self) -> str | None:
        """What `commbench pairs` paired. None for any other test on two hosts."""
        return _between(self.rows[0])

    @cached_property
    def hosts(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(end.host for end in self.ends))

    @property
    def failure(self) -> str | None:
        return next((row.reason for row in self.rows if row.result.status == "failed"), None)

    @property
    def broken(self) -> CaseResult | None:
        """The result that says that its own link failed a probe."""
        return next((row.result for row in self.rows if row.result.broken_pair), None)

    @property
    def is_wrong(self) -> bool:
        return any(row.result.status == "wrong" for row in self.rows)

    @property
    def latency(self) -> CollectiveSummary | None:
        small = (row for row in self.rows if row.time_s and row.case.size_bytes <= LATENCY_BYTES)
        of_network = (row for row in small if not row.host_bound)
        return min(of_network, key=lambda row: row.case.size_bytes, default=None)

    @property
    def latency_s(self) -> float | None:
        return self.latency.time_s if self.latency else None

    @property
    def judged_points(self) -> dict[CollectiveSummary, Hashable]:
        """What a row must share with another pair's to be compared with it."""
        hosts, cases = len(self.hosts), ((row, row.case) for row in self.rows)
        return {
            row: (hosts, case.size_bytes, case.dtype, case.op, case.in_place)
            for row, case in cases
            if case.size_bytes >= LEAST_JUDGED_BYTES and row.result.has_times
        }

    @cached_property
    def largest(self) -> list[CollectiveSummary]:
        """The rows that determine its bandwidth: down to a quarter of its largest size."""
        return _largest(row for row in self.rows if row.case.size_bytes > LATENCY_BYTES)

    @property
    def busbw_gb_s(self) -> float | None:
        rates = [row.busbw_gb_s or 0 for row in self.largest]
        return float(median(rates)) if rates else None


@dataclass(frozen=True)
class Share:
    share: float
    # At the fast end of its interval, so that noise alone does not flag a pair.
    best_share: float
    is_slow: bool
    # The reference bandwidth: the rate of --expect, or that of the other pairs.
    usual_gb_s: float
    is_expected: bool


@dataclass(frozen=True, eq=False)
class PairSet:
    """The pairs of one cluster that ran one test."""

    pairs: Sequence[Pair]
    tolerance: Tolerance

    @property
    def first(self) -> CollectiveSummary:
        return self.pairs[0].rows[0]

    @cached_property
    def ends(self) -> list[Endpoint]:
        return sorted({end for pair in self.pairs for end in pair.ends}, key=lambda end: end.order)

    @cached_property
    def shares(self) -> dict[Pair, Share]:
        """Each pair's bandwidth relative to its reference, for the pairs that have one."""
        alike: dict[Hashable, dict[Pair, CollectiveSummary]] = defaultdict(dict)
        points = {pair: pair.judged_points for pair in self.pairs}
        for pair, own in points.items():
            for row, point in own.items():
                alike[point][pair] = row
        usual = cache(lambda point: _usual({p: row.busbw_gb_s for p, row in alike[point].items()}))
        among_peers: dict[Pair, Share] = {}
        for pair, own in points.items():
            with_peers = (row for row, point in own.items() if len(alike[point]) > 1)
            peers = [(row, usual(own[row])) for row in _largest(with_peers)]
            if peers and not shares_cores(pair):
                among_peers[pair] = _share(peers, self.tolerance.slow_share, is_expected=False)
        found = self._with_slow_hosts(among_peers)
        for pair in self.pairs:
            expected = [
                (row, gb_s)
                for row in pair.largest
                if (rate_bit_s := pair.run.expect_bit_s)
                and row.case.size_bytes >= LEAST_JUDGED_BYTES
                and (gb_s := expected_busbw_gb_s(row, rate_bit_s / 8e9))
            ]
            if expected:
                least = least_share(expected[-1][0], self.tolerance.slow_share)
                shares = _share(expected, least, is_expected=True), *filter(None, [found.get(pair)])
                found[pair] = max(shares, key=lambda share: share.is_slow)
        return found

    def _with_slow_hosts(self, shares: Mapping[Pair, Share]) -> dict[Pair, Share]:
        across = group_by((one for one in shares if len(one.hosts) == 2), lambda one: one.hosts)
        links = {hosts: median(shares[one].share for one in own) for hosts, own in across.items()}
        limits, found = slow_in_pairs(links, self.tolerance), dict(shares)
        for pair in (one for own in across.values() for one in own):
            if shares[pair].best_share < max(limits.get(host, 0) for host in pair.hosts):
                found[pair] = replace(shares[pair], is_slow=True)
        return found

    @cached_property
    def shortfalls(self) -> dict[Pair, Share]:
        return {pair: share for pair, share in self.shares.items() if share.is_slow}


def _largest(rows: Iterable[CollectiveSummary]) -> list[CollectiveSummary]:
    timed = [row for row in rows if row.result.has_times]
    most = max((row.case.size_bytes for row in timed), default=0)
    return [row for row in timed if 4 * row.case.size_bytes >= most and row.busbw_gb_s]


def shares_cores(pair: Pair) -> bool:
    """If so, its bandwidth over loopback depends mostly on the scheduler."""
    run = pair.run
    if len(pair.hosts) > 1 or not run.world.on_cpu or pair.rows[0].emulated:
        return False
    cores = [core for one in run.ranks if one.host in pair.hosts for core in one.cores or ()]
    return not run.world.pin or len(set(cores)) < len(cores)


def _usual(rates: Mapping[Pair, float]) -> float:
    """What a healthy pair reaches, even if most pairs are not healthy, or a few are very fast."""
    if len(rates) <= FEW_PAIRS:
        return max(rates.values())
    upper = float(np.quantile(list(rates.values()), 0.75, method="higher"))
    fast = [pair for pair, rate in rates.items() if SLOW_SHARE * rate > upper]
    partners: dict[Endpoint, set[Endpoint]] = defaultdict(set)
    for one, other in (pair.ends for pair in fast):
        partners[one].add(other)
        partners[other].add(one)
    # Healthy hosts are all fast with each other, and odd pairs are not.
    grouped = [pair for pair in fast if partners[pair.ends[0]] & partners[pair.ends[1]]]
    if grouped and len(_ends(grouped)) >= LEAST_HEALTHY_SHARE * len(_ends(rates)):
        return float(np.median([rates[pair] for pair in grouped]))
    return upper


def _ends(pairs: Iterable[Pair]) -> set[Endpoint]:
    return {end for pair in pairs for end in pair.ends}


def _share(
    rows: Sequence[tuple[CollectiveSummary, float]], least: float, is_expected: bool
) -> Share:
    shares = [(row.busbw_gb_s or 0) / usual for row, usual in rows]
    margins = [(row.time_s or 0) / (row.time_lo_s or row.time_s or 1) for row, _ in rows]
    best = float(median(map(mul, shares, margins)))
    usual_gb_s = float(median(usual for _, usual in rows))
    return Share(float(median(shares)), best, best < least, usual_gb_s, is_expected)


def pair_sets(runs: Iterable[Run], tolerance: Tolerance = DEFAULT_TOLERANCE) -> list[PairSet]:
    by_test: dict[Hashable, dict[Ends, list[Pair]]] = defaultdict(dict)
    for run in sorted(runs, key=lambda run: run.order):
        for (test, ends), pair in pairs_of(run).items():
            _add(by_test[test].setdefault(ends, []), pair)
    counting = (_counting(list(by_ends.values())) for by_ends in by_test.values())
    return [PairSet(part, tolerance) for pairs in counting for part in clusters(pairs)]


def _add(tests: list[Pair], new: Pair) -> None:
    """Repeats in one log are one test, unless the log dates them or they disagree."""
    old = tests[-1] if tests else None
    is_at_once = old and abs(new.run.started_at - old.run.started_at) < SAME_MOMENT
    if old and is_at_once and new.run.shares_log_with(old.run) and not rates_differ(old, new):
        tests[-1] = replace(old, rows=old.rows + new.rows, repeats=[*old.repeats, new.run])
    else:
        tests.append(new)


def rates_differ(*pairs: Pair) -> bool:
    sizes = [{row.case.size_bytes for row in one.largest} for one in pairs]
    low, high = sorted(one.busbw_gb_s or 0 for one in pairs)
    return sizes[0] == sizes[1] and low < SLOW_SHARE * high


def repeats_all_of(new: Iterable[Case], old: Iterable[Case]) -> bool:
    """Whether a test went as far as an earlier one, with each of its types and reductions."""

    def reach(cases: Iterable[Case]) -> dict[Hashable, int]:
        ordered = sorted((one for one in cases if one.size_bytes), key=lambda one: one.size_bytes)
        return {(one.dtype, one.settings["op"]): one.size_bytes for one in ordered}

    reached = reach(new)
    return all(reached.get(kind, 0) >= size for kind, size in reach(old).items())


def _counting(by_pair: Sequence[list[Pair]]) -> list[Pair]:
    """Each pair's latest test. Of several that may be the latest, the worst counts."""

    @cache
    def best_gb_s(size_bytes: int) -> float:
        rows = (row for tests in by_pair for one in tests for row in one.rows)
        return max(row.busbw_gb_s or 0 for row in rows if row.case.size_bytes == size_bytes)

    def badness(one: Pair) -> tuple[bool, bool, float]:
        judged = [row for row in one.largest if row.case.size_bytes >= LEAST_JUDGED_BYTES]
        shares = [(row.busbw_gb_s or 0) / best_gb_s(row.case.size_bytes) for row in judged]
        return one.is_wrong, bool(one.failure), -median(shares or [1.0])

    found = []
    for tests in by_pair:
        latest = [a for a in tests if not any(b.run.is_known_after(a.run) for b in reversed(tests))]
        earlier = [one for one in tests if one not in latest]
        ordered = sorted(latest, key=badness) if len(latest) > 1 else latest
        found.append(reduce(_after, [*earlier, *ordered]))
    return found


def _after(old: Pair, new: Pair) -> Pair:
    """A later test replaces an earlier one, but keeps its large sizes if it has none itself."""
    is_cleared = repeats_all_of(*([row.case for row in one.rows] for one in (new, old)))
    if (old.failure or old.is_wrong) and not (is_cleared or new.failure or new.is_wrong):
        return old
    judged = [row for row in old.largest if row.case.size_bytes >= LEAST_JUDGED_BYTES]
    if any(row.case.size_bytes >= LEAST_JUDGED_BYTES for row in new.rows) or new.failure:
        judged = []
    return replace(new, rows=new.rows + judged, earlier=[*old.earlier, old])


def _between(row: CollectiveSummary) -> str | None:
    return row.case.between if isinstance(row.case, PairCase) else None


def is_pairs_run(run: Run) -> bool:
    return any(isinstance(result.case, PairCase) for result in run.results)


@derived
def pairs_of(run: Run) -> Mapping[tuple[Hashable, Ends], Pair]:
    found: dict[tuple[Hashable, Ends], Pair] = {}
    is_ours = is_pairs_run(run)
    rows = rows_of_kind(run, CollectiveSummary) if is_ours or len(run.hosts) == 2 else ()
    for row, *more in group_by(rows, lambda row: _unsized(row.case)).values():
        if between := _between(row):
            by_rank = between == RANKS
            ends = [
                Endpoint(run.ranks[n].host, n if by_rank else None) for n in row.group_ranks or ()
            ]
        elif _is_plain_transfer(row):
            ends = list(map(Endpoint, run.hosts))
        else:
            continue
        first, second = sorted(ends, key=lambda end: end.order)
        case, world = row.case, row.world
        test = (
            *(case.benchmark, between, case.link, world.backend, world.device, case.algo),
            *(row.statistic, case.group_size or world.world_size, tuple(run.env.items())),
            # Rank 1 of one job is not rank 1 of another.
            tuple(rank.host for rank in run.ranks) if between == RANKS else None,
            None if is_ours else row.case.mode,
        )
        found.setdefault((test, (first, second)), Pair((first, second), run)).rows.extend(
            (row, *more)
        )
    return found


@lru_cache(maxsize=4096)
def _unsized(case: Case) -> Case:
    return replace(case.unsized(), in_place=None)


def _is_plain_transfer(row: CollectiveSummary) -> bool:
    is_special = row.case.compute or row.case.group_size or row.case.chunk_bytes
    return row.case.benchmark in COLLECTIVES and not (is_special or row.run.ran_alone)


def clusters(pairs: Sequence[Pair]) -> Iterator[list[Pair]]:
    """Splits pairs into clusters: hosts that no chain of pairs connects may be unrelated.

    One or two rounds of tests connect hosts only in small trees, so trees with the same device and
    host name pattern are kept together.
    """
    # Slow to import, and most results have no pairs.
    from scipy.cluster.hierarchy import DisjointSet

    linked = DisjointSet(host for pair in pairs for host in pair.hosts)
    for pair in pairs:
        linked.merge(pair.hosts[0], pair.hosts[-1])
    tested = {(pair.hosts, linked[pair.hosts[0]]) for pair in pairs}
    links = Counter(root for _, root in tested)
    parts: dict[Hashable, list[Pair]] = defaultdict(list)
    for pair in sorted(pairs, key=lambda pair: [end.order for end in pair.ends]):
        root = linked[pair.hosts[0]]
        is_tree = links[root] < linked.subset_size(root)
        family = pair.run.ranks[0].device_model, host_family(pair.hosts[0])
        parts[family if is_tree else root].append(pair)
    return iter(parts.values())
