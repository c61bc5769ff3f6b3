"""Says in plain words which case of a sweep to use."""

from dataclasses import dataclass

from commbench.analysis.choice import Choice, median_s
from commbench.analysis.statistics import MIN_PAIRS, Estimate
from commbench.core.text import counted
from commbench.core.units import format_seconds

# An unproven gain of this size is mentioned, so that noise is not mistaken for no difference.
NOTABLE_GAIN = 0.1


@dataclass(frozen=True)
class Verdict:
    sentence: str
    # A line to paste.
    code: str | None = None


def versus_baseline(choice: Choice, baseline_name: str, pick: str, unit: str = "") -> str:
    """`pick` names the best case, and `unit` follows its time."""
    best, baseline, gain = choice.best, choice.baseline, choice.gain
    time = format_seconds(median_s(best)) + unit
    if len(choice.candidates) == 1:
        return f"only {baseline_name if baseline else pick} has a result ({time})"
    if baseline is None:
        tied = f", in a tie with {counted(len(choice.ties), 'other')}" if choice.ties else ""
        return f"{pick} is best at {time}{tied}; there is no result for {baseline_name} to compare"
    if baseline.group != best.group and baseline not in choice.ties:
        return (
            f"{pick} exposes the least communication, but was not timed in the same rounds as "
            f"{baseline_name}; run just those two to measure its gain"
        )
    if gain and choice.beats_baseline:
        return f"{pick} is best: it takes {less_time(gain, baseline_name)}"
    doubt = ""
    if choice.rounds < MIN_PAIRS:
        doubt = f", but a comparison needs --iters {MIN_PAIRS} or more"
    elif gain and gain.value >= NOTABLE_GAIN:
        doubt = (
            f"; {pick} looked {gain.value:.0%} faster, and more --iters would show whether it is"
        )
    return (
        f"nothing measurably beats {baseline_name} ({counted(choice.rounds, 'iteration')}){doubt}"
    )


def less_time(gain: Estimate, other: str) -> str:
    return f"{gain.value:.1%} less time than {other} {interval(gain)}"


def interval(gain: Estimate) -> str:
    return f"(95% interval {gain.lo:.1%} to {gain.hi:.1%})"
