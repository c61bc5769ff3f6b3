"""Takes apart the results of collectives that ran in several groups of ranks at once."""

from __future__ import annotations

from dataclasses import replace

from commbench.analysis.choice import sweeps_of
from commbench.analysis.launches import pooled
from commbench.core.results import CaseResult, Run


def reported_sweeps(run: Run) -> list[list[CaseResult]]:
    """The run's sweeps, with one for each group, which holds only its ranks' samples."""
    return sweeps_of(part for result in pooled(run.results) for part in _parts(run, result))


def _parts(run: Run, result: CaseResult) -> list[CaseResult]:
    if not result.case.is_grouped:
        return [result]
    return [
        replace(
            result,
            case=replace(result.case, group_index=index),
            samples={name: samples[ranks] for name, samples in result.samples.items()},
        )
        for index, ranks in enumerate(run.groups_of(result.case))
    ]
