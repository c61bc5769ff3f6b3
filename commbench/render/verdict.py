"""Says in plain words which case of a sweep to use."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from commbench.analysis.choice import SLOWER, TIE, TIE_SHARE, UNCLEAR, Choice
from commbench.analysis.statistics import Estimate
from commbench.core.case import Case
from commbench.core.results import CaseResult
from commbench.text.numbers import percent
from commbench.text.wording import capitalized, few, listed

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


def ranking_sentences(choice: Choice, name: Callable[[Case], str]) -> list[str]:
    """Which cases are best, equally good, slower and unclear. Empty for a single case."""
    if len(choice.candidates) == 1:
        return []
    sentences = [*_conclusion(choice, name), "; ".join(_comparisons(choice, name))]
    return [
        f"{text if '=' in text.split()[0] else capitalized(text)}." for text in sentences if text
    ]


def _conclusion(choice: Choice, name: Callable[[Case], str]) -> Iterator[str]:
    best, baseline = name(choice.best.case), choice.baseline
    if baseline is None:
        if choice.is_clearly_best:
            yield f"{best} is best"
    elif choice.gain and choice.beats_baseline:
        yield f"{best} is best: it takes {less_time(choice.gain, name(baseline.case))}"
    elif baseline.group != choice.best.group and baseline not in choice.ties:
        yield (
            f"{best} exposes the least communication, but was not timed in the same rounds as "
            f"{name(baseline.case)}; run just those two to measure its gain"
        )
    else:
        yield f"nothing measurably beats {name(baseline.case)}"


def _comparisons(choice: Choice, name: Callable[[Case], str]) -> Iterator[str]:
    def names(results: Sequence[CaseResult]) -> str:
        own = [name(one.case) for one in results]
        return listed(own) if len(own) <= MAX_NAMED else few(own, MAX_NAMED - 1)

    def ranked(standing: str) -> list[CaseResult]:
        return [one for one in choice.candidates if choice.standings.get(one) == standing]

    if ties := ranked(TIE):
        equal = [one for one in choice.candidates if one is choice.best or one in ties]
        yield f"{names(equal)} are equally good (within {TIE_SHARE:.0%})"
    slower = sorted(ranked(SLOWER), key=lambda one: -choice.slowdowns[one].value)
    for index, one in enumerate(slower[:2]):
        than = "" if ties or index else f" than {name(choice.best.case)}"
        yield f"{name(one.case)} is {percent(choice.slowdowns[one].value)} slower{than}"
    if unclear := ranked(UNCLEAR):
        rest = "the rest" if ties or slower else "the others"
        against = f"{names(unclear)} against {name(choice.best.case)}"
        yield f"the samples cannot rank {against if len(unclear) <= 2 else rest}"


def less_time(gain: Estimate, other: str) -> str:
    return f"{gain.value:.1%} less time than {other} {interval(gain)}"


def interval(gain: Estimate) -> str:
    return f"(95% interval {gain.lo:.1%} to {gain.hi:.1%})"
