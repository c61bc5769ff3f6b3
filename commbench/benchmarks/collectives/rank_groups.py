"""Reads `--groups`: how the ranks are split so that a collective runs in all groups at once."""

import re
from collections.abc import Sequence

from commbench.core.errors import UsageError, choose
from commbench.core.grouping import ranks_by

INTRA_NODE, INTER_NODE, ALL = "intra-node", "inter-node", "all"


def parse_groups(flag: str, item: str) -> str | None:
    """None means all ranks in one group."""
    if re.fullmatch("[0-9]{1,9}", item):
        return str(int(item))
    try:
        name = choose(flag, item.replace("_", "-"), (INTRA_NODE, INTER_NODE, ALL))
    except UsageError as error:
        raise UsageError(f"{error} Or give the number of ranks per group.") from None
    return None if name == ALL else name


def rank_groups(grouping: str | None, hosts: Sequence[str]) -> list[list[int]]:
    """`hosts` has each rank's host. The groups have equal sizes, and are in torch's order."""
    count = len(hosts)
    if grouping is None:
        return [list(range(count))]
    if grouping not in (INTRA_NODE, INTER_NODE):
        size = int(grouping)
        if size < 2 or count % size:
            raise UsageError(
                f"--groups {size}: a group needs 2 ranks or more, and its size must divide the "
                f"number of ranks, which is {count}."
            )
        return [list(range(start, start + size)) for start in range(0, count, size)]
    by_host = ranks_by(hosts)
    fewest, most = (pick(by_host, key=lambda host: len(by_host[host])) for pick in (min, max))
    if len(by_host[fewest]) != len(by_host[most]):
        raise UsageError(
            f"--groups {grouping} needs equally many ranks on every host, but {most} has "
            f"{len(by_host[most])} and {fewest} has {len(by_host[fewest])}."
        )
    if grouping == INTRA_NODE:
        groups, lack = list(by_host.values()), "each host has a single rank"
    else:
        groups = list(map(sorted, zip(*by_host.values(), strict=True)))
        lack = "all ranks are on one host"
    if len(groups[0]) == 1:
        raise UsageError(f"--groups {grouping}: {lack}, so nothing would be sent.")
    return groups
