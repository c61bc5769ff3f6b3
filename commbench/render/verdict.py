"""Says in plain words which case of a sweep to use."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from commbench.analysis.choice import SLOWER, TIE, TIE_SHARE, UNCLEAR, Choice
from commbench.analysis.statistics import Estimate
from commbench.core.case import Case
from commbench.core.results import CaseResult
from commbench.text.numbers import percent
from commbench.text.wording import capitalized, listed

MAX_NAMED = 4


@dataclass(frozen=True)
class Verdict:
    sentence: str
    # A line to paste.
    code: str | None = None
    # Makes it an item of a list, with this in front.
    label: str | None = None

    @property
    def text(self) -> str:
        return f"{self.label}: {self.sentence}" if self.label else self.sentence


def ranking_sentences(
    choice: Choice, name: Callable[[Case], str], no_gain: str | None = None
) -> list[str]:
    """Which cases are best, equally good, slower and unclear. Empty for a single case.

    `no_gain` says in the benchmark's own words that nothing beats the baseline.
    """
    if len(choice.candidates) == 1:
        return []
    sentences = [*_conclusion(choice, name, no_gain), *_comparisons(choice, name)]
    return [f"{text if '=' in text.split()[0] else capitalized(text)}." for text in sentences]


def _conclusion(choice: Choice, name: Callable[[Case], str], no_gain: str | None) -> Iterator[str]:
    best, baseline = name(choice.best.case), choice.baseline
    if baseline is None:
        if choice.is_clearly_best:
            yield f"{best} is best"
    elif choice.gain and choice.beats_baseline:
        yield f"{best} is best: it takes {less_time(choice.gain, name(baseline.case))}"
    elif baseline.group != choice.best.group and baseline not in choice.ties:
        yield (
            f"{best} exposes the least communication, but was not timed in the same rounds as "
            f"{name(baseline.case)}. Run just those two to measure its gain"
        )
    elif no_gain and (baseline is choice.best or baseline in choice.ties):
        yield no_gain
    else:
        yield f"nothing is measurably faster than {name(baseline.case)}"


def _comparisons(choice: Choice, name: Callable[[Case], str]) -> Iterator[str]:
    def names(results: Sequence[CaseResult]) -> str:
        own = [name(one.case) for one in results]
        if len(own) > MAX_NAMED:
            return f"{', '.join(own[: MAX_NAMED - 1])} and {len(own) - MAX_NAMED + 1} others"
        # As in "chunk sizes 1 MiB and 4 MiB".
        if len(own) > 1 and all(" size " in one for one in own):
            values = [one.partition(" size ")[2] for one in own]
            return f"{own[0].partition(' size ')[0]} sizes {listed(values)}"
        return listed(own)

    def ranked(standing: str) -> list[CaseResult]:
        return [one for one in choice.candidates if choice.standings.get(one) == standing]

    best = name(choice.best.case)
    if ties := ranked(TIE):
        equal = [one for one in choice.candidates if one is choice.best or one in ties]
        yield f"{names(equal)} are equally good (within {TIE_SHARE:.0%})"
    slower = ranked(SLOWER)
    if choice.beats_baseline:
        slower = [one for one in slower if one is not choice.baseline]
    if slower:
        most = percent(max(choice.slowdowns[one].value for one in slower))
        if len(slower) == 1:
            yield f"{names(slower)} is {most} slower than {best}"
        else:
            yield f"{names(slower)} are slower than {best}, by up to {most}"
    if unclear := ranked(UNCLEAR):
        yield f"more samples are needed to compare {names(unclear)} with {best}"


def less_time(gain: Estimate, other: str) -> str:
    return f"{gain.value:.1%} less time than {other} {interval(gain)}"


def interval(gain: Estimate) -> str:
    return f"(95% interval {gain.lo:.1%} to {gain.hi:.1%})"
