"""Picks the best chunk size of a sweep, and says how sure the pick is."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from commbench.analysis.overlap import exposed_by_round, slowest
from commbench.analysis.statistics import Estimate, trimmed_mean
from commbench.spec.plan import Case
from commbench.spec.results import CaseResult, Floats


@dataclass(frozen=True)
class Choice:
    candidates: tuple[CaseResult, ...]
    best: CaseResult
    # Candidates that the samples cannot tell from the best.
    ties: tuple[CaseResult, ...]
    # What a user gets without tuning: PyTorch's default buckets, or the whole message.
    baseline: CaseResult | None
    # The share of the baseline's time that the best saves.
    gain: Estimate | None
    # False where the candidates did not all take turns, and are ranked by exposed time.
    alternated: bool

    @property
    def beats_baseline(self) -> bool:
        return self.gain is not None and self.gain.surely_positive


def chunk_sweeps(results: Iterable[CaseResult]) -> list[list[CaseResult]]:
    """One run's results, gathered by everything but chunking."""
    sweeps: dict[Case, list[CaseResult]] = defaultdict(list)
    for result in results:
        sweeps[result.case.unchunked()].append(result)
    return list(sweeps.values())


def choose_chunk(sweep: Sequence[CaseResult]) -> Choice | None:
    candidates = tuple(result for result in sweep if result.status == "ok")
    if not candidates:
        return None
    alternated = len({result.group for result in candidates}) == 1
    by_time = alternated or not candidates[0].case.measures_overlap
    cost_s = {
        result: slowest(result.samples, "time_s") if by_time else exposed_by_round(result.samples)
        for result in candidates
    }
    untuned = "default" if candidates[0].case.is_step else "none"
    baseline = next((result for result in candidates if result.case.chunking == untuned), None)

    # The best of many looks good by luck alone, so the intervals allow for the number compared.
    gains = {
        result: _saving(cost_s, baseline, result, comparisons=len(candidates) - 1)
        for result in candidates
        if baseline is not None and not _same_transfers(result, baseline)
    }
    winners = [result for result, gain in gains.items() if gain.surely_positive]
    best = min(winners or candidates, key=lambda result: float(np.median(cost_s[result])))
    ties = tuple(
        result
        for result in candidates
        if result is not best
        and (_same_transfers(result, best) or not _saving(cost_s, result, best).surely_positive)
    )
    return Choice(candidates, best, ties, baseline, gains.get(best), alternated)


def _same_transfers(one: CaseResult, other: CaseResult) -> bool:
    """Different caps can give one layout; any difference between those is noise."""
    if one.case.is_step:
        return one.facts.bucket_bytes == other.facts.bucket_bytes
    return one.case.nominal_chunk_bytes == other.case.nominal_chunk_bytes


def _saving(
    cost_s: dict[CaseResult, Floats], old: CaseResult, new: CaseResult, comparisons: int = 1
) -> Estimate:
    """The share of `old`'s time that `new` saves, round by round."""
    rounds = min(len(cost_s[old]), len(cost_s[new]))
    old_time_s = np.median(slowest(old.samples, "time_s"))
    return trimmed_mean((cost_s[old][:rounds] - cost_s[new][:rounds]) / old_time_s, comparisons)
