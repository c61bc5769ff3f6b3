"""Applies the rules of every kind of finding."""

from collections.abc import Sequence
from dataclasses import dataclass

from commbench.core.results import Result
from commbench.diagnosis.causes import causes_of
from commbench.diagnosis.evidence import Evidence
from commbench.diagnosis.kind import Finding, all_kinds
from commbench.diagnosis.scatter import DEFAULT_TOLERANCE, Tolerance


@dataclass(frozen=True)
class Diagnosis:
    evidence: Evidence
    # Faults first.
    findings: Sequence[Finding]

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.fault]


def diagnose(results: Sequence[Result], tolerance: Tolerance = DEFAULT_TOLERANCE) -> Diagnosis:
    evidence = Evidence(results, tolerance)
    found = [one for kind in all_kinds().values() for rule in kind.rules for one in rule(evidence)]
    found += (one.finding(job) for job in evidence.jobs for one in causes_of(job))
    explained = explained_ids(found)
    kept = (one for one in found if not (_follows(one) and explained.issuperset(one.run_ids)))
    return Diagnosis(evidence, sorted(kept, key=lambda one: not one.fault))


def explained_ids(findings: Sequence[Finding]) -> set[str]:
    """The results whose failure has a known cause."""
    causes = (one for one in findings if one.fault and all_kinds()[one.kind].explains_failure)
    return {run_id for one in causes for run_id in one.run_ids}


def _follows(finding: Finding) -> bool:
    kind = all_kinds()[finding.kind]
    is_advice = not (finding.fault or kind.explains_failure)
    return bool(finding.run_ids) and (kind.only_reports_failure or is_advice)
