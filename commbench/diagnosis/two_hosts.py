"""How the bus bandwidth on two hosts with several ranks each relates to the network's rate.

NCCL's tree and NVLS show more than the network carries. They reduce within each host first, and
then send the message across only once.
"""

from commbench.benchmarks.collectives.summary import CollectiveSummary
from commbench.core.units import GIB, NATIVE
from commbench.diagnosis.nccl_setup import host_setups
from commbench.diagnosis.scatter import Tolerance
from commbench.text.numbers import format_bytes

# What NCCL reaches of a network's rate, with messages of this size.
EFFICIENCY, SATURATING_BYTES = 0.96, GIB
ASK_FOR_RING = "Run it again with NCCL_ALGO=Ring, whose bus bandwidth is the network's rate."


def expected_busbw_gb_s(row: CollectiveSummary, host_gb_s: float) -> float | None:
    """None for send and receive, where only one rank of each host uses the network."""
    ranks, name = row.case.ranks_in(row.world.world_size), row.case.collective.name
    if ranks == 2 or name not in ("alltoall", "sendrecv"):
        return host_gb_s
    # Half the ranks each send half their buffer across.
    return host_gb_s * row.case.bus_factor(ranks) / (ranks / 4) if name == "alltoall" else None


def may_be_inflated(row: CollectiveSummary) -> bool:
    run, case = row.run, row.case
    is_of_nccl = run.world.backend in ("nccl", "rccl") and case.algo == NATIVE
    ranks = case.ranks_in(run.world.world_size)
    # A pasted table may not list its hosts.
    has_layout = len(run.hosts) == 2 < ranks or (not run.hosts and ranks == 16)
    if not (is_of_nccl and has_layout and case.collective.name == "allreduce"):
        return False
    settings = run.env, run.ranks[0].environment, *(one.settings for one in host_setups(run))
    algos = {one["NCCL_ALGO"].lower() for one in settings if "NCCL_ALGO" in one}
    return not algos & {"ring", "allreduce:ring"}


def least_share(row: CollectiveSummary, slow_share: float) -> float:
    """Of an expected rate. Half the network must not be able to reach it."""
    if row.case.size_bytes < SATURATING_BYTES or not may_be_inflated(row):
        return slow_share
    half = EFFICIENCY / 2 * row.case.bus_factor(row.world.world_size)
    return max(slow_share, half * slow_share / Tolerance.slow_share)


def caveat(row: CollectiveSummary, expected_gb_s: float) -> str:
    return (
        "On two hosts, NCCL's tree and NVLS inflate bus bandwidth. If it used either, the network "
        f"carried only {row.algbw_gb_s / expected_gb_s:.0%} of the expected rate, at "
        f"{format_bytes(row.case.size_bytes)}."
    )
