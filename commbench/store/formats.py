"""The result format's version, and the migrations from earlier ones."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from commbench.core.errors import Failure, FailureKind
from commbench.core.plan import Sampling, World
from commbench.core.registry import benchmarks
from commbench.core.results import CaseResult, RankInfo, Run
from commbench.core.settings import settings_of

_CASES = [benchmark.case for benchmark in benchmarks().values()]
_RECORDS = (Run, World, Sampling, RankInfo, CaseResult, *_CASES, *(case.facts for case in _CASES))
# The format that added each column. A file that is older reads as having the field's default.
ADDED_IN = {name: one.since for record in _RECORDS for name, one in settings_of(record).items()}
FORMAT_VERSION = max(ADDED_IN.values())


def migrated(run: Run, version: int) -> Run:
    if version < 2:
        run = replace(run, results=tuple(map(_with_wire_bytes, run.results)))
    return _with_failures(run) if version < 6 else run


def _with_wire_bytes(result: CaseResult) -> CaseResult:
    """Format 1 had no compression."""
    sent: dict[str, Any] = {"wire_bytes": sum(result.facts.transfer_bytes)}
    return replace(result, facts=replace(result.facts, **sent)) if sent["wire_bytes"] else result


def _with_failures(run: Run) -> Run:
    hosts = [rank.host for rank in run.ranks]
    kinds: dict[str, FailureKind] = {"wrong": "wrong-result", "failed": "other"}

    def failure(status: str, reason: str | None) -> Failure | None:
        return Failure.from_text(kinds[status], reason or "", hosts) if status in kinds else None

    results = tuple(
        replace(one, failure=failure(one.status, one.reason)) if one.status in kinds else one
        for one in run.results
    )
    return replace(run, results=results, outcome_failure=failure(run.outcome, run.outcome_reason))
