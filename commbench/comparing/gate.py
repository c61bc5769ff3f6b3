"""What `compare` concludes from all cases together, and whether NEW passes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from commbench.analysis.statistics import ERROR_RATE, Estimate, Variance
from commbench.comparing.comparison import Change, Comparison, compare, verdict_of
from commbench.comparing.entries import CaseEntry
from commbench.comparing.matching import Matching
from commbench.core.grouping import group_by
from commbench.core.results import Run
from commbench.text.wording import counted, few

# An unclear verdict does not pass if the time looks longer by this many thresholds.
SUSPECT_THRESHOLDS = 4
_ENDINGS = {"failed": "failed", "interrupted": "was interrupted", "unfinished": "was killed"}


@dataclass(frozen=True)
class Gate:
    matching: Matching
    comparisons: Sequence[Comparison]
    threshold: float
    # Over all cases that decide, and that have a time on both sides.
    ratio: Estimate | None
    verdict: Change | None
    # Why NEW fails, apart from the verdicts.
    problems: Sequence[str]
    # The unclear cases of runs that look much slower, and the largest ratio of those runs.
    suspects: Sequence[Comparison] = ()
    suspected_ratio: float = 1.0

    @property
    def fails(self) -> bool:
        is_slower = self.verdict == "slower" or any(one.is_regression for one in self.comparisons)
        return is_slower or bool(self.problems)

    @property
    def passes(self) -> bool:
        return not (self.fails or self.suspects)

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
    if not (timed := [one for one in comparisons if one.ratio and one.decides]):
        return Gate(matching, comparisons, threshold, None, None, problems)
    by_runs = list(group_by(timed, lambda one: (one.base.run, one.new.run)).values())
    change, margin = _overall(by_runs)
    ratio = Estimate(*(math.exp(change + side * margin) for side in (0, -1, 1)))
    verdict = verdict_of(change - margin, change + margin, math.log1p(threshold))
    # One slow run must not hide among others that are unchanged.
    parts = [*by_runs, *filter(None, map(_bandwidth_cases, by_runs))]
    looks = [(_apparent_ratio(own), own) for own in parts]
    slow = [(value, own) for value, own in looks if value > 1 + SUSPECT_THRESHOLDS * threshold]
    suspects = [one for _, own in slow for one in own if one.verdict == "unclear"]
    worst = max(value for value, _ in looks)
    return Gate(matching, comparisons, threshold, ratio, verdict, problems, suspects, worst)


def _bandwidth_cases(own: Sequence[Comparison]) -> list[Comparison]:
    """A log's two largest sizes, if they slowed alike. Its other sizes would outweigh them."""
    sizes = sorted({one.new.size_bytes for one in own})[-2:]
    largest = [one for one in own if one.has_log and one.new.size_bytes in sizes]
    ratios = [one.median_ratio for one in largest]
    return largest if ratios and min(ratios) ** 2 > max(ratios) else []


def _weighted(own: Sequence[Comparison], values: Sequence[float]) -> float:
    """Precise cases count for more."""
    return float(np.average(values, weights=[1 / max(one.own_margin, 1e-3) ** 2 for one in own]))


def _mean_change(own: Sequence[Comparison]) -> float:
    return _weighted(own, [math.log(one.ratio.value) for one in own if one.ratio])


def _apparent_ratio(own: Sequence[Comparison]) -> float:
    by_medians = _weighted(own, [math.log(one.median_ratio) for one in own])
    return math.exp(max(_mean_change(own), by_medians))


def _overall(by_runs: Sequence[Sequence[Comparison]]) -> tuple[float, float]:
    """The mean log ratio over pairs of runs, and its margin.

    A machine's drift can move all cases together, so their margins are averaged and do not shrink.
    """
    changes = np.array(list(map(_mean_change, by_runs)))
    margin = float(np.mean([_weighted(own, [one.own_margin for one in own]) for own in by_runs]))
    if (count := len(changes)) > 2:
        margin = max(margin, Variance(changes.var(ddof=1) / count, count - 1).margin(ERROR_RATE))
    return float(changes.mean()), margin


def _problems(matching: Matching) -> Iterator[str]:
    for status, text in (("wrong", "a WRONG result"), ("failed", "a failure")):
        if bad := [one for one in matching.only_new if one.status == status]:
            where = few(one.run.name for one in bad)
            yield f"NEW has {text} in {counted(len(bad), 'case')} that BASE lacks, in {where}."
    for run in matching.new_runs:
        if run.outcome != "complete" and not run.is_imported and (lack := _lack(matching, run)):
            yield f"In NEW, {run.name} {_ENDINGS[run.outcome]}, and {lack}."
            return


def _lack(matching: Matching, ended: Run) -> str | None:
    """What is not known because that run ended early."""
    if missed := sum(bool(one.time_s) for one in matching.only_base):
        return f"{counted(missed, 'case')} of BASE went unmeasured"
    compared = [new for _, new in matching.pairs if isinstance(new, CaseEntry)]
    if unchecked := sum(one.run is ended and one.result.partial for one in compared):
        return f"{counted(unchecked, 'case')} went unfinished and unchecked"
    earlier = (one for one in compared if ended.is_known_after(one.run))
    if stale := sum(
        one.run.command == ended.command and not _resumes(ended, one.run) for one in earlier
    ):
        return f"for {counted(stale, 'case')} there is only an earlier run's time"
    is_last = not any(run.is_known_after(ended) for run in matching.new_runs)
    return "it finished no case" if is_last and all(one.partial for one in ended.results) else None


def _resumes(run: Run, earlier: Run) -> bool:
    return run.suite_id is not None and run.suite_id == earlier.suite_id


def _doubts(matching: Matching, comparisons: Sequence[Comparison]) -> Iterator[str]:
    untimed = [one.base for one in comparisons if not (one.ratio or one.broke)]
    if missing := sum(bool(one.time_s and one.decides) for one in (*matching.only_base, *untimed)):
        yield f"--strict: NEW has no time for {counted(missing, 'case')} of BASE."
    if unclear := sum(one.decides and one.verdict == "unclear" for one in comparisons):
        yield f"--strict: the verdict is unclear for {counted(unclear, 'case')}."
