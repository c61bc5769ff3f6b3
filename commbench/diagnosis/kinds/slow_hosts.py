"""A host that is slower by itself than the others are in the same test."""

from collections.abc import Hashable, Iterator, Sequence

from commbench.analysis.summary import rows_of_kind
from commbench.benchmarks.collectives.summary import CollectiveSummary
from commbench.core.caching import derived
from commbench.core.grouping import group_by
from commbench.core.results import Run
from commbench.diagnosis.evidence import Evidence, latest
from commbench.diagnosis.kind import Findings, Kind
from commbench.diagnosis.kinds.nccl_paths import setup_remedies
from commbench.diagnosis.nccl_setup import host_setups
from commbench.diagnosis.pairs import LEAST_JUDGED_BYTES, is_pairs_run
from commbench.diagnosis.scatter import DEFAULT_TOLERANCE, Tolerance, slow_by_themselves
from commbench.text.numbers import format_bytes, significant

SLOW_HOST = Kind(
    "slow-host",
    "Slow hosts",
    22,
    "Check its nvidia-smi nvlink -s and topo -m, its Fabric Manager, its GPUs' clocks, and its "
    "kernel log.",
)
# On CPUs, one launch of a healthy host can be a third slower than the next.
CPU_SHARE = 0.6
# Tests that differ in these are meant to differ in speed.
_CHOICES = ("NCCL_ALGO", "NCCL_PROTO", "NCCL_NVLS_ENABLE", "NCCL_MAX_NCHANNELS", "NCCL_MAX_CTAS")
_CPU_REMEDY = "Measure it again, and check its other processes, its clock rate and its memory."


def _test(row: CollectiveSummary) -> Hashable:
    run, case = row.run, row.case.unsized()
    shape = run.world.backend, run.world.world_size, run.ranks[0].device_model, row.statistic
    settings = (item for one in host_setups(run) for item in one.settings.items())
    given = *run.ranks[0].environment.items(), *settings
    chosen = frozenset((*run.env.items(), *(item for item in given if item[0] in _CHOICES)))
    return case.benchmark, case.dtype, case.mode, case.algo, *shape, chosen


def _judged_rows(run: Run) -> Iterator[CollectiveSummary]:
    for row in rows_of_kind(run, CollectiveSummary):
        is_special = row.case.group_size or row.case.chunk_bytes or row.emulated or row.host_bound
        if row.busbw_gb_s and row.case.size_bytes >= LEAST_JUDGED_BYTES and not is_special:
            yield row


def _at_common_size(rows: Sequence[CollectiveSummary]) -> list[CollectiveSummary]:
    """Each host's row of the largest size that most hosts have. Of several runs, the worse."""
    by_size = group_by(rows, lambda row: row.case.size_bytes)
    size = max(by_size, key=lambda size: (len({row.run.hosts[0] for row in by_size[size]}), size))
    by_run = group_by(by_size[size], lambda row: row.run).values()
    best = (max(own, key=lambda row: row.busbw_gb_s) for own in by_run)
    ordered = sorted(best, key=lambda row: -row.busbw_gb_s)
    return list({row.run.hosts[0]: row for row in ordered}.values())


@derived
def compared_hosts(evidence: Evidence) -> list[list[CollectiveSummary]]:
    """For each test that ran on several single hosts, a row of each host."""
    runs = (run for run in latest(evidence.runs) if len(run.hosts) == 1 < run.world.world_size)
    rows = (row for run in runs if not is_pairs_run(run) for row in _judged_rows(run))
    return [own for own in map(_at_common_size, group_by(rows, _test).values()) if len(own) > 1]


@SLOW_HOST.in_cluster
def _slow_hosts(evidence: Evidence) -> Findings:
    for rows in compared_hosts(evidence):
        by_host, tolerance = {row.run.hosts[0]: row for row in rows}, evidence.tolerance
        if (on_cpu := rows[0].world.on_cpu) and tolerance == DEFAULT_TOLERANCE:
            tolerance = Tolerance(CPU_SHARE, CPU_SHARE)
        rates = {host: row.busbw_gb_s for host, row in by_host.items()}
        for host, usual_gb_s in slow_by_themselves(rates, tolerance).items():
            row = by_host[host]
            message = (
                f"{host} reaches {significant(row.busbw_gb_s)} GB/s by itself, in "
                f"{row.case.benchmark} of {format_bytes(row.case.size_bytes)}: "
                f"{row.busbw_gb_s / usual_gb_s:.0%} of the {significant(usual_gb_s)} GB/s that "
                "other hosts reach."
            )
            remedy = _CPU_REMEDY if on_cpu else setup_remedies(evidence).get(row.run)
            yield SLOW_HOST.finding(message, row.run, remedy=remedy)
