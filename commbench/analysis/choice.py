"""Groups results into sweeps, and picks the best case of each."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from commbench.analysis.launches import case_time, pooled
from commbench.analysis.overlap import exposed_by_round, slowest
from commbench.analysis.statistics import Estimate, trimmed_mean
from commbench.core.grouping import group_by
from commbench.core.results import CaseResult, Floats, Run

# A median this far above the best is never reported as a tie, however noisy the samples are.
TIE_RATIO = 1.25


@dataclass(frozen=True)
class Choice:
    candidates: tuple[CaseResult, ...]
    best: CaseResult
    # Candidates that are statistically indistinguishable from the best.
    ties: tuple[CaseResult, ...]
    # What a user gets without tuning: PyTorch's default buckets, or the whole message.
    baseline: CaseResult | None
    # The fraction of the baseline's time that the best saves, if the two were interleaved.
    gain: Estimate | None

    @property
    def beats_baseline(self) -> bool:
        return self.gain is not None and self.gain.surely_positive

    @property
    def rounds(self) -> int:
        return int(self.best.samples["time_s"].shape[1])

    @property
    def runner_up(self) -> CaseResult | None:
        """What the best is compared with if there is no baseline: a tie, or the next fastest."""
        others = [one for one in self.candidates if one is not self.best]
        return min(self.ties or others, key=median_s, default=None)

    @property
    def proven_lead(self) -> Estimate | None:
        """The fraction of the runner-up's time that the best saves, if that is significant."""
        runner_up = self.runner_up
        lead = time_saved(runner_up, self.best, len(self.candidates) - 1) if runner_up else None
        return lead if lead and lead.surely_positive else None

    @property
    def recommended(self) -> CaseResult | None:
        """The best case if its gain is significant, and otherwise the baseline."""
        return self.best if self.beats_baseline else self.baseline


def sweeps_of(results: Iterable[CaseResult]) -> list[list[CaseResult]]:
    """One run's results, grouped by everything but the swept axis."""
    return list(group_by(results, lambda result: result.case.sweep_key()).values())


def were_interleaved(sweep: Iterable[CaseResult]) -> bool:
    return len({result.group for result in sweep if result.has_times}) <= 1


def choose_best(sweep: Sequence[CaseResult]) -> Choice | None:
    candidates = tuple(result for result in sweep if result.has_times)
    if not candidates:
        return None
    baseline = next((result for result in candidates if result.case.is_baseline), None)

    # The best of many looks good by chance, so the intervals correct for multiple comparisons.
    comparisons = len(candidates) - 1
    gains = {
        result: gain
        for result in candidates
        if baseline and (gain := time_saved(baseline, result, comparisons))
    }
    if were_interleaved(candidates) or not candidates[0].case.measures_overlap:
        winners = [result for result, gain in gains.items() if gain.surely_positive]
        best = min(winners or candidates, key=median_s)
    else:
        best = min(candidates, key=lambda one: float(np.median(exposed_by_round(one.samples))))
    ties = tuple(one for one in candidates if one is not best and _ties(one, best, comparisons))
    return Choice(candidates, best, ties, baseline, gains.get(best))


def _times_s(result: CaseResult) -> Floats:
    return slowest(result.samples, "time_s")


def median_s(result: CaseResult) -> float:
    return case_time(result).value


def _ties(other: CaseResult, best: CaseResult, comparisons: int) -> bool:
    if _same_transfers(other, best):
        return True
    saving = time_saved(other, best, comparisons)
    if saving is None or saving.lo is None or saving.surely_positive:
        return False
    return median_s(other) <= TIE_RATIO * median_s(best)


def _same_transfers(one: CaseResult, other: CaseResult) -> bool:
    return one.case.transfer_key(one.facts) == other.case.transfer_key(other.facts)


def time_saved(old: CaseResult, new: CaseResult, comparisons: int) -> Estimate | None:
    """The fraction of `old`'s time that `new` saves. None unless their rounds were interleaved."""
    if old.group != new.group or _same_transfers(old, new) or not (old.samples and new.samples):
        return None
    old_s, new_s = _times_s(old), _times_s(new)
    if len(old_s) != len(new_s):
        return None
    # With log ratios, the variance of a much slower candidate does not hide the difference.
    ratio = trimmed_mean(np.log(old_s / new_s), comparisons)
    lo, hi = (None if end is None else 1 - math.exp(-end) for end in (ratio.lo, ratio.hi))
    return Estimate(1 - math.exp(-ratio.value), lo, hi)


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
