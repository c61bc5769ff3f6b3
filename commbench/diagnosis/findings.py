"""Applies the rules of every kind of finding."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from commbench.core.results import Result
from commbench.diagnosis import kinds
from commbench.diagnosis.evidence import Evidence
from commbench.diagnosis.kind import Finding, Kind
from commbench.jobs.record import Job


@dataclass(frozen=True)
class Diagnosis:
    evidence: Evidence
    # Faults first.
    findings: Sequence[Finding]

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.fault]


@cache
def all_kinds() -> dict[str, Kind]:
    modules = (
        import_module(f"{kinds.__name__}.{one.name}") for one in iter_modules(kinds.__path__)
    )
    declared = (one for module in modules for one in vars(module).values() if isinstance(one, Kind))
    return {one.name: one for one in sorted(declared, key=lambda kind: kind.position)}


def diagnose(results: Sequence[Result]) -> Diagnosis:
    evidence = Evidence(results)
    found = (one for kind in all_kinds().values() for rule in kind.rules for one in rule(evidence))
    return Diagnosis(evidence, sorted(found, key=lambda one: not one.fault))


def job_findings(job: Job) -> list[Finding]:
    return [one for kind in all_kinds().values() for rule in kind.job_rules for one in rule(job)]
