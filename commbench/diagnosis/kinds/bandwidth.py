"""Bandwidth that is compared with an expected rate, or with a published figure."""

from commbench.core.units import MIB
from commbench.diagnosis.evidence import Evidence, latest
from commbench.diagnosis.expectations import largest_rows, reached
from commbench.diagnosis.kind import Findings, Kind
from commbench.diagnosis.kinds.nccl_paths import has_rdma_gpus, setup_remedies
from commbench.diagnosis.nccl_setup import host_setups

# A single 100 Gbit/s card carries more than twice this, with messages of that size.
TCP_GB_S, LARGE_BYTES = 5, 256 * MIB
BELOW_EXPECTED = Kind(
    "below-expected",
    "Less bandwidth than expected",
    30,
    "Run it again with NCCL_DEBUG=INFO, so that the log shows NCCL's paths, and look for a bad "
    "link with commbench pairs.",
)
KNOWN_FIGURE = Kind(
    "known-figure",
    "Published figures for these GPUs",
    31,
    "If that is your platform, --expect NAME makes falling short of it a fault.",
    fault=False,
)


@BELOW_EXPECTED.in_cluster
def _below_expected(evidence: Evidence) -> Findings:
    for one in (one for one in evidence.judgments if one.is_fault):
        yield BELOW_EXPECTED.finding(
            one.text, one.run, remedy=setup_remedies(evidence).get(one.run)
        )


@KNOWN_FIGURE.in_cluster
def _known_figures(evidence: Evidence) -> Findings:
    """Of many hosts that reach a figure, one is an example."""
    unasked = [one for one in evidence.judgments if not one.is_asked]
    example = next((one.run for one in unasked if one.outcome != "below"), None)
    kept = (one for one in unasked if one.outcome == "below" or one.run is example)
    return (KNOWN_FIGURE.finding(one.text, one.run) for one in kept)


@BELOW_EXPECTED.in_cluster
def _below_any_rdma_network(evidence: Evidence) -> Findings:
    """For logs without NCCL's lines, which would show the reason."""
    for run in latest(evidence.healthy_runs):
        is_judged = run.expect_bit_s or run.expect_platform or host_setups(run)
        if is_judged or len(run.hosts) < 2 or not has_rdma_gpus(run):
            continue
        row = max(largest_rows(run).values(), key=lambda row: row.busbw_gb_s, default=None)
        if row and row.case.size_bytes >= LARGE_BYTES and row.busbw_gb_s < TCP_GB_S:
            message = (
                f"{reached(row)}. That is the speed of TCP, and far below any network that is "
                f"sold with the {run.ranks[0].device_model}."
            )
            yield BELOW_EXPECTED.finding(message, run)
