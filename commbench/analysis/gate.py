"""What `compare` concludes from all cases together, and whether NEW passes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from commbench.analysis.comparison import Change, Comparison, compare, verdict_of
from commbench.analysis.findings import run_name
from commbench.analysis.matching import Matching
from commbench.analysis.statistics import ERROR_RATE, Estimate, Variance
from commbench.core.grouping import group_by
from commbench.core.text import counted, few

_ENDINGS = {"failed": "failed", "interrupted": "was interrupted", "unfinished": "was killed"}


@dataclass(frozen=True)
class Gate:
    matching: Matching
    comparisons: Sequence[Comparison]
    threshold: float
    # Over all cases with a time on both sides.
    ratio: Estimate | None
    verdict: Change | None
    # Why NEW fails, apart from the verdicts.
    problems: Sequence[str]

    @property
    def passes(self) -> bool:
        is_slower = self.verdict == "slower" or any(one.is_regression for one in self.comparisons)
        return not (is_slower or self.problems)

    @property
    def keys(self) -> dict[str, object]:
        """What every row of `--format json` says of the whole."""
        ratio = self.ratio
        return {
            "overall_ratio": ratio and ratio.value,
            "overall_ratio_lo": ratio and ratio.lo,
            "overall_ratio_hi": ratio and ratio.hi,
            "overall_verdict": self.verdict,
            "passed": self.passes,
        }


def judge(matching: Matching, threshold: float, strict: bool) -> Gate:
    comparisons = compare(matching.pairs, threshold)
    problems = [*_problems(matching), *(_doubts(matching, comparisons) if strict else ())]
    if not (timed := [one for one in comparisons if one.ratio]):
        return Gate(matching, comparisons, threshold, None, None, problems)
    change, margin = _overall(timed)
    ratio = Estimate(*(math.exp(change + side * margin) for side in (0, -1, 1)))
    verdict = verdict_of(change - margin, change + margin, math.log1p(threshold))
    return Gate(matching, comparisons, threshold, ratio, verdict, problems)


def _overall(timed: Sequence[Comparison]) -> tuple[float, float]:
    """The mean log ratio over pairs of runs, and its margin. Precise cases count for more.

    A machine's drift can move all cases together, so their margins are averaged and do not shrink.
    """
    by_run = []
    for own in group_by(timed, lambda one: (one.base.run, one.new.run)).values():
        values = [(math.log(one.ratio.value), one.own_margin) for one in own if one.ratio]
        weights = [1 / max(margin, 1e-3) ** 2 for _, margin in values]
        by_run.append(np.average(values, axis=0, weights=weights))
    changes, margins = np.transpose(by_run)
    margin, count = float(margins.mean()), len(changes)
    if count > 2:
        margin = max(margin, Variance(changes.var(ddof=1) / count, count - 1).margin(ERROR_RATE))
    return float(changes.mean()), margin


def _problems(matching: Matching) -> Iterator[str]:
    for status, text in (("wrong", "a WRONG result"), ("failed", "a failure")):
        if bad := [one for one in matching.only_new if one.result.status == status]:
            where = few(run_name(one.run) for one in bad)
            yield f"NEW has {text} in {counted(len(bad), 'case')} that BASE lacks, in {where}."
    ended = [run for run in matching.new_runs if run.outcome != "complete" and not run.is_imported]
    if ended and (missed := [one for one in matching.only_base if one.result.has_times]):
        yield (
            f"In NEW, {run_name(ended[0])} {_ENDINGS[ended[0].outcome]}, and "
            f"{counted(len(missed), 'case')} of BASE went unmeasured."
        )


def _doubts(matching: Matching, comparisons: Sequence[Comparison]) -> Iterator[str]:
    untimed = [one.base for one in comparisons if not (one.ratio or one.broke)]
    if missing := sum(one.result.has_times for one in (*matching.only_base, *untimed)):
        yield f"--strict: NEW has no time for {counted(missing, 'case')} of BASE."
    if unclear := sum(one.verdict == "unclear" for one in comparisons):
        yield f"--strict: the verdict is unclear for {counted(unclear, 'case')}."
