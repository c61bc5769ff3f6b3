"""Finds the hosts that are slower than the scatter among their peers can explain."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from statistics import median, median_high

from commbench.core.errors import UsageError
from commbench.core.units import parse_threshold

# How many standard errors below its peers a host must be.
ERRORS = 4
# A few values can agree by chance, so their scatter is blended with that of healthy clusters.
USUAL_PAIR_SCATTER, USUAL_HOST_SCATTER, USUAL_WEIGHT = 0.06, 0.025, 3
# Far slower links are bad by themselves, and would hide a host that is a little slow.
LEAST_LINK_SHARE = 0.6
# Fewer links show no scatter, so a fixed share applies.
LEAST_LINKS, FEW_LINKS_SHARE = 3, 0.8


@dataclass(frozen=True)
class Tolerance:
    """The shares of the healthy bandwidth below which something is slow."""

    # Healthy pairs of one cluster are within 20% of each other; a lost lane or rail halves a link.
    slow_share: float = 0.7
    # For a host, which must also stand out from the scatter of its peers.
    host_share: float = 0.9


DEFAULT_TOLERANCE = Tolerance()


def parse_tolerance(given: str | float | None) -> Tolerance:
    if given is None:
        return DEFAULT_TOLERANCE
    if not 0 < (shortfall := parse_threshold("--threshold", given)) < 1:
        raise UsageError(f"--threshold must be above 0% and below 100%, not {given}.")
    return Tolerance(1 - shortfall, 1 - shortfall)


def _scatter(values: Collection[float], usual: float = 0.0) -> float:
    """A standard deviation that ignores outliers."""
    center = median(values)
    own = 1.4826 * median(abs(value - center) for value in values)
    weight = USUAL_WEIGHT if usual else 0
    return math.sqrt((len(values) * own**2 + weight * usual**2) / (len(values) + weight))


def _peers(scores: Mapping[str, float]) -> dict[str, float]:
    least = median_high(scores.values()) + math.log(Tolerance.host_share)
    return {host: score for host, score in scores.items() if score >= least}


def slow_by_themselves(rates: Mapping[str, float], tolerance: Tolerance) -> dict[str, float]:
    """The slow hosts, each with the rate of its peers."""
    scores = {host: math.log(rate) for host, rate in rates.items()}
    found, peers = {}, _peers(scores)
    for host, score in scores.items():
        if others := [one for peer, one in peers.items() if peer != host]:
            error = _scatter(others, USUAL_HOST_SCATTER) * math.sqrt(1 + 1 / len(others))
            share = min(tolerance.host_share, math.exp(-ERRORS * error))
            if math.exp(score - median(others)) < max(share, tolerance.slow_share):
                found[host] = math.exp(median(others))
    return found


def _by_host(links: Mapping[tuple[str, ...], float]) -> dict[str, dict[str, float]]:
    found: dict[str, dict[str, float]] = defaultdict(dict)
    for (one, other), value in links.items():
        found[one][other] = found[other][one] = value
    return found


def slow_in_pairs(
    shares: Mapping[tuple[str, ...], float], tolerance: Tolerance
) -> dict[str, float]:
    """The slow hosts, each with the share below which one of its pairs counts as slow."""
    if not shares:
        return {}
    # Where few pairs are healthy, their shares are above 1.
    upper = [sorted(own.values())[3 * len(own) // 4] for own in _by_host(shares).values()]
    least_share = LEAST_LINK_SHARE * max(median_high(upper), 1)
    links = {hosts: math.log(one) for hosts, one in shares.items() if one >= least_share}
    if not (by_host := _by_host(links)):
        return {}
    peers = _peers({host: median(own.values()) for host, own in by_host.items()})
    found, best = {}, max(peers.values())
    for host, partners in by_host.items():
        own = [value for partner, value in partners.items() if partner in peers]
        if len(own) < 2 or median(own) > best + math.log(tolerance.host_share):
            continue
        others = peers.keys() - {host}
        rest = [value for hosts, value in links.items() if others.issuperset(hosts)]
        if not rest:
            continue
        # The error of a median is a quarter larger than that of a mean.
        error = 1.25 * _scatter(rest, USUAL_PAIR_SCATTER) * math.sqrt(1 / len(own) + 1 / len(rest))
        among_hosts = _scatter([peers[one] for one in others])
        least = max(-math.log(tolerance.host_share), ERRORS * error, (ERRORS - 1) * among_hosts)
        if len(rest) < LEAST_LINKS:
            least = -math.log(min(FEW_LINKS_SHARE, tolerance.host_share))
        if (shortfall := median(rest) - median(own)) > least:
            found[host] = math.exp(median(rest) - shortfall / 3)
    return found
