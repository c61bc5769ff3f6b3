"""Applies the rules of every kind of finding."""

from collections.abc import Sequence
from dataclasses import dataclass

from commbench.core.results import Result
from commbench.diagnosis.causes import causes_of
from commbench.diagnosis.evidence import Evidence
from commbench.diagnosis.kind import Finding, all_kinds


@dataclass(frozen=True)
class Diagnosis:
    evidence: Evidence
    # Faults first.
    findings: Sequence[Finding]

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.fault]


def diagnose(results: Sequence[Result]) -> Diagnosis:
    evidence = Evidence(results)
    found = [one for kind in all_kinds().values() for rule in kind.rules for one in rule(evidence)]
    found += (one.finding(job) for job in evidence.jobs for one in causes_of(job))
    return Diagnosis(evidence, sorted(found, key=lambda one: not one.fault))
