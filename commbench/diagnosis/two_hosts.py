"""On two hosts, NCCL's tree and NVLS show a higher bus bandwidth than the network carries.

They reduce within each host first, and then send the message across only once.
"""

from commbench.benchmarks.collectives.summary import CollectiveSummary
from commbench.core.units import MIB, NATIVE
from commbench.diagnosis.nccl_setup import host_setups
from commbench.diagnosis.scatter import Tolerance

# What NCCL reaches of a network's rate, with messages of this size.
EFFICIENCY, SATURATING_BYTES = 0.96, 256 * MIB
ASK_FOR_RING = "Run it again with NCCL_ALGO=Ring, whose bus bandwidth is the network's rate."


def may_be_inflated(row: CollectiveSummary) -> bool:
    run, case = row.run, row.case
    is_of_nccl = run.world.backend in ("nccl", "rccl") and case.algo == NATIVE
    has_layout = len(run.hosts) == 2 < case.ranks_in(run.world.world_size)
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
        f"carried only {row.algbw_gb_s / expected_gb_s:.0%} of the expected rate."
    )
