"""Which ranks meet in which round of `pairs`."""

from __future__ import annotations

from collections.abc import Sequence

from commbench.core.errors import UsageError, choose
from commbench.core.roster import ranks_by

HOSTS, RANKS = "hosts", "ranks"
# Up to this size a time counts as latency.
LATENCY_BYTES = 4096


def parse_between(given: str | None, hosts: Sequence[str]) -> str:
    several = len(set(hosts)) > 1
    between = choose("--between", given, (HOSTS, RANKS)) if given else HOSTS if several else RANKS
    if between == HOSTS and not several:
        raise UsageError("--between hosts: all ranks are on one host. Use --between ranks.")
    if len(hosts) < 2:
        raise UsageError("pairs needs 2 ranks or more.")
    return between


def round_count(between: str, hosts: Sequence[str]) -> int:
    count = len(_players(between, hosts))
    return count - 1 + count % 2


def round_pairs(between: str, number: int, hosts: Sequence[str]) -> list[list[int]]:
    """A round-robin tournament: no rank is in two pairs of a round, and any two meet once."""
    players, rounds = _players(between, hosts), round_count(between, hosts)
    places = [
        ((number + step) % rounds, (number - step) % rounds) for step in range(1, (rounds + 1) // 2)
    ]
    # With an odd count there is no last player, and the one that would meet it rests.
    places += [(number % rounds, rounds)] * (rounds < len(players))
    return sorted(sorted((players[a], players[b])) for a, b in places)


def _players(between: str, hosts: Sequence[str]) -> Sequence[int]:
    if between == RANKS:
        return range(len(hosts))
    return [ranks[0] for ranks in ranks_by(hosts).values()]
