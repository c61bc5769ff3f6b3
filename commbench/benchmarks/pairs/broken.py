"""Decides from the TCP probes which pairs of a round cannot be measured, and says why."""

import os
from collections.abc import Sequence
from itertools import permutations

from commbench.core.errors import LARGE_LOST, NO_CONNECTION, Failure
from commbench.core.results import Status
from commbench.worker.pairwise import PairwisePeers

Broken = tuple[Status, str, Failure]


def broken_pairs(pairs: Sequence[Sequence[int]], peers: PairwisePeers) -> list[Broken]:
    """Every rank calls this, and gets the same."""
    failed, hosts, found = peers.failed_probes, peers.hosts, []
    # A firewall may allow connections in one direction only, and Gloo needs only one of them.
    own = next((pair for pair in pairs if peers.rank in pair), [])
    kinds = [failed[way].kind for way in permutations(own) if way in failed]
    is_in_doubt = kinds == [NO_CONNECTION] and peers.backend_name == "gloo"
    connects = peers.all_gather(peers.gloo_connects(own if is_in_doubt else None))
    nccl_interfaces = peers.all_gather(os.environ.get("NCCL_SOCKET_IFNAME", "").lstrip("="))
    for a, b in pairs:
        probes = {way: failed[way] for way in ((a, b), (b, a)) if way in failed}
        if not probes or (connects[a] and connects[b]):
            continue
        interfaces = " and ".join(dict.fromkeys(one.interface for one in probes.values()))
        names, where = f"{hosts[a]} and {hosts[b]}", f"over TCP on {interfaces}"
        if any(one.kind == LARGE_LOST for one in probes.values()):
            failure = Failure.of(LARGE_LOST, (a, b), hosts)
            reason = f"{names} connect {where}, and small packets pass, but large ones do not"
        else:
            failure = Failure.of(NO_CONNECTION, (a, b), hosts)
            errors = (f"from {hosts[source]}: {one.error}" for (source, _), one in probes.items())
            reason = f"{names} cannot connect {where} ({'; '.join(errors)})"
        status: Status = "failed"
        if peers.backend_name == "nccl":
            reason += ". NCCL was not tested between them"
            # Unless it is told to use this interface, NCCL may have no need of it.
            if any(nccl_interfaces[target] != one.interface for (_, target), one in probes.items()):
                status = "skipped"
        found.append((status, reason, failure))
    return found
