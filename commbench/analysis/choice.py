"""Groups results into sweeps, and picks the best case of each."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from commbench.analysis.launches import case_time, pooled
from commbench.analysis.overlap import exposed_by_round
from commbench.analysis.ratios import Ratios
from commbench.analysis.statistics import Estimate
from commbench.core.case import Case
from commbench.core.grouping import group_by
from commbench.core.results import CaseResult, Run

BEST, FASTEST, TIE, SLOWER, UNCLEAR = "best", "fastest", "tie", "slower", "unclear"
# A tie is shown to take at most this fraction more time than the best.
TIE_SHARE = 0.05


@dataclass(frozen=True)
class Choice:
    candidates: tuple[CaseResult, ...]
    best: CaseResult
    # What a user gets without tuning: PyTorch's default buckets, or the whole message.
    baseline: CaseResult | None
    # The fraction of the baseline's time that the best saves, if the two were interleaved.
    gain: Estimate | None
    # The fraction more time than the best that each candidate of the same rounds takes.
    slowdowns: Mapping[CaseResult, Estimate]

    @cached_property
    def standings(self) -> dict[CaseResult, str]:
        """How each other candidate compares with the best."""
        return {one: self._standing(one) for one in self.candidates if one is not self.best}

    def _standing(self, result: CaseResult) -> str:
        if _same_transfers(result, self.best):
            return TIE
        slowdown = self.slowdowns.get(result)
        if slowdown is None or slowdown.hi is None:
            return UNCLEAR
        if slowdown.surely_positive:
            return SLOWER
        return TIE if slowdown.hi <= TIE_SHARE else UNCLEAR

    def ranking(self, result: CaseResult) -> str:
        """The best is called that only once it is shown to beat what it has to."""
        if result is not self.best:
            return self.standings[result]
        if result is self.baseline:
            return FASTEST
        if self.beats_baseline or (self.baseline is None and self.is_clearly_best):
            return BEST
        rivals = [self.baseline] if self.baseline else self.standings
        return TIE if TIE in map(self.standings.get, rivals) else UNCLEAR

    @property
    def ties(self) -> tuple[CaseResult, ...]:
        return tuple(one for one, standing in self.standings.items() if standing == TIE)

    @property
    def beats_baseline(self) -> bool:
        return self.gain is not None and self.gain.surely_positive

    @property
    def is_clearly_best(self) -> bool:
        return set(self.standings.values()) == {SLOWER}

    @property
    def rounds(self) -> int:
        return int(self.best.samples["time_s"].shape[1])

    @property
    def recommended(self) -> CaseResult | None:
        """The best case if its gain is significant, and otherwise the baseline."""
        return self.best if self.beats_baseline else self.baseline


# The logs of a cluster repeat a few cases.
@lru_cache(maxsize=4096)
def _sweep_key(case: Case) -> Case:
    return case.sweep_key()


def sweeps_of(results: Iterable[CaseResult]) -> list[list[CaseResult]]:
    """One run's results, grouped by everything but the swept axis."""
    return list(group_by(results, lambda result: _sweep_key(result.case)).values())


def were_interleaved(sweep: Iterable[CaseResult]) -> bool:
    return len({one.group for one in sweep if one.has_times and one.case.is_candidate}) <= 1


def choose_best(sweep: Sequence[CaseResult]) -> Choice | None:
    candidates = tuple(one for one in sweep if one.has_times and one.case.is_candidate)
    if not candidates:
        return None
    baseline = next((result for result in candidates if result.case.is_baseline), None)
    if len(candidates) == 1:
        return Choice(candidates, candidates[0], baseline, None, {})
    ratios = Ratios(candidates)

    def saved(old: CaseResult | None, new: CaseResult) -> Estimate | None:
        return None if old is None or _same_transfers(old, new) else ratios.saved(old, new)

    gains = {one: gain for one in candidates if (gain := saved(baseline, one))}
    if were_interleaved(candidates) or not candidates[0].case.measures_overlap:
        winners = [result for result, gain in gains.items() if gain.surely_positive]
        fastest_first = sorted(winners or candidates, key=median_s)
        # Under drift, the lowest median can belong to a case that is slower round by round.
        unbeaten = (
            one
            for one in fastest_first
            if not any((gain := saved(one, r)) and gain.surely_positive for r in fastest_first)
        )
        best = next(unbeaten, fastest_first[0])
    else:
        best = min(candidates, key=lambda one: float(np.median(exposed_by_round(one.samples))))
    others = (one for one in candidates if not _same_transfers(one, best))
    slowdowns = {one: found for one in others if (found := ratios.slowdown(one, best))}
    return Choice(candidates, best, baseline, gains.get(best), slowdowns)


def median_s(result: CaseResult) -> float:
    return case_time(result).value


def _same_transfers(one: CaseResult, other: CaseResult) -> bool:
    return one.case.transfer_key(one.facts) == other.case.transfer_key(other.facts)


def reported_sweeps(run: Run) -> list[list[CaseResult]]:
    """The run's sweeps, with one for each group, which holds only its ranks' samples."""
    return sweeps_of(part for one in pooled(run.results) for part in _parts(run, one))


def _parts(run: Run, result: CaseResult) -> list[CaseResult]:
    if not result.case.has_row_per_group:
        return [result]
    return [
        replace(
            result,
            case=replace(result.case, group_index=index),
            samples={name: samples[ranks] for name, samples in result.samples.items()},
        )
        for index, ranks in run.groups_in(result).items()
    ]
