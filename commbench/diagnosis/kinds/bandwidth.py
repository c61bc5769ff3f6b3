"""Bandwidth that is compared with an expected rate, or with a published figure."""

from commbench.diagnosis.evidence import Evidence
from commbench.diagnosis.kind import Findings, Kind
from commbench.diagnosis.kinds.nccl_paths import setup_remedies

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
    return (
        KNOWN_FIGURE.finding(one.text, one.run) for one in evidence.judgments if not one.is_asked
    )
