"""A host that is slower by itself than the others are in the same test."""

from collections.abc import Hashable
from statistics import median_high

from commbench.benchmarks.collectives.summary import CollectiveSummary
from commbench.core.caching import derived
from commbench.core.grouping import group_by
from commbench.diagnosis.evidence import Evidence, latest
from commbench.diagnosis.expectations import largest_rows
from commbench.diagnosis.kind import Findings, Kind
from commbench.diagnosis.kinds.nccl_paths import setup_remedies
from commbench.diagnosis.pairs import LEAST_JUDGED_BYTES, SLOW_SHARE
from commbench.text.numbers import format_bytes, significant
from commbench.text.wording import counted

SLOW_HOST = Kind(
    "slow-host",
    "Slow hosts",
    22,
    "Check its nvidia-smi nvlink -s and topo -m, its Fabric Manager, its GPUs' clocks, and its "
    "kernel log.",
)
LEAST_HOSTS = 3


def _test(row: CollectiveSummary) -> Hashable:
    run, case = row.run, row.case.unsized()
    shape = run.world.backend, run.world.world_size, run.ranks[0].device_model, row.statistic
    return case.benchmark, case.dtype, row.case.size_bytes, row.case.mode, *shape, *run.env.items()


@derived
def compared_hosts(evidence: Evidence) -> list[list[CollectiveSummary]]:
    """For each test that ran on several single hosts, each host's slowest row."""
    runs = (run for run in latest(evidence.runs) if len(run.hosts) == 1 < run.world.world_size)
    rows = (row for run in runs if not run.world.on_cpu for row in largest_rows(run).values())
    judged = [row for row in rows if row.case.size_bytes >= LEAST_JUDGED_BYTES]
    judged.sort(key=lambda row: -row.busbw_gb_s)
    tests = ({row.run.hosts[0]: row for row in own} for own in group_by(judged, _test).values())
    return [list(by_host.values()) for by_host in tests if len(by_host) >= LEAST_HOSTS]


@SLOW_HOST.in_cluster
def _slow_hosts(evidence: Evidence) -> Findings:
    for rows in compared_hosts(evidence):
        usual_gb_s = median_high(row.busbw_gb_s for row in rows)
        for row in (one for one in rows if one.busbw_gb_s < SLOW_SHARE * usual_gb_s):
            message = (
                f"{row.run.hosts[0]} reaches {significant(row.busbw_gb_s)} GB/s by itself, in "
                f"{row.case.benchmark} of {format_bytes(row.case.size_bytes)}: "
                f"{row.busbw_gb_s / usual_gb_s:.0%} of the median of {counted(len(rows), 'host')}."
            )
            yield SLOW_HOST.finding(message, row.run, remedy=setup_remedies(evidence).get(row.run))
