"""Says in plain words which chunk size to use."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from commbench.analysis.choice import Choice, choose_chunk, chunk_sweeps, median_s
from commbench.analysis.launches import pooled
from commbench.analysis.statistics import MIN_PAIRS, Estimate
from commbench.core.backends import RING
from commbench.core.plan import TUNE, Case
from commbench.core.results import CaseResult, Run
from commbench.core.text import counted
from commbench.core.units import NATIVE, format_bytes, format_seconds
from commbench.render.wording import (
    cap_name,
    chunk_name,
    groups_name,
    knob_names,
    link_name,
    megabytes,
)

# An unproven gain of this share is mentioned, so that noise does not pass for "no difference".
GAIN_WORTH_A_LOOK, TUNING_GAIN_WORTH_A_LOOK = 0.1, 0.03
_SWITCH_ARGUMENTS = {
    "find_unused": "find_unused_parameters",
    "bucket_view": "gradient_as_bucket_view",
    "static_graph": "static_graph",
}


@dataclass(frozen=True)
class Verdict:
    sentence: str
    # A line to paste.
    code: str | None = None


def verdicts(run: Run) -> list[Verdict]:
    """A sentence for each link and setting, on the largest message swept."""
    choices = list(filter(None, map(choose_chunk, chunk_sweeps(pooled(run.results)))))
    by_setting = {
        choice.best.case.unchunked().unsized(): choice
        for choice in choices
        if choice.best.case.is_step or len(choice.candidates) > 1
    }
    return [*map(verdict_of, by_setting.values()), *map(Verdict, _algo_sentences(choices))]


def verdict_of(choice: Choice) -> Verdict:
    case = choice.best.case
    if not case.is_step:
        finding = _finding(choice, "the whole message", f"a chunk size of {chunk_name(case)}")
        where = _where(case) + " by ring" * (case.algo == RING)
        return Verdict(f"For {format_bytes(case.size_bytes)} {where}, {finding}.")
    knobs = knob_names(case)
    where = f"On the {link_name(case)}" + (f" ({', '.join(knobs)})" if knobs else "")
    if case.is_strategy:
        return Verdict(f"{where}, {_ranking(choice)}.")
    if case.benchmark == TUNE and choice.baseline:
        code = _constructor_call(case) if choice.beats_baseline else None
        return Verdict(f"{where}, {_recommendation(choice)}", code)
    pick = _cap_argument(case) + " (one bucket per tensor)" * (case.chunk_bytes == 0)
    return Verdict(f"{where}, {_finding(choice, 'the default', pick)}.")


def _algo_sentences(choices: Sequence[Choice]) -> list[str]:
    """The ring against the library's own, each at its best chunk size, on the largest message."""
    bests = {choice.best.case.unchunked(): choice.best for choice in choices}
    sentences = {}
    for case, ring in bests.items():
        if case.algo == RING and (native := bests.get(replace(case, algo=NATIVE))):
            speed = median_s(native) / median_s(ring)
            sentences[case.unsized()] = (
                f"For {format_bytes(case.size_bytes)} {_where(case)}, the ring is {speed:.2f} "
                f"times as fast as the library's own: {format_seconds(median_s(ring))} "
                f"({chunk_name(ring.case)}) against {format_seconds(median_s(native))} "
                f"({chunk_name(native.case)})."
            )
    return list(sentences.values())


def _where(case: Case) -> str:
    return f"on the {link_name(case)}" + f" in {groups_name(case)}" * bool(case.groups)


def _cap_argument(case: Case) -> str:
    cap = case.bucket_cap_mb
    if isinstance(cap, tuple):
        return f"bucket_cap_mb_list=[{', '.join(map(megabytes, cap))}]"
    return f"bucket_cap_mb={megabytes(cap or 0)}"


def _constructor_call(case: Case) -> str:
    """With every argument that shaped the buckets that were timed."""
    switches = (f"{name}=True" for key, name in _SWITCH_ARGUMENTS.items() if getattr(case, key))
    return f"DistributedDataParallel({', '.join(['model', _cap_argument(case), *switches])})"


def _recommendation(choice: Choice) -> str:
    gain, rounds = choice.gain, _rounds(choice.best)
    if gain and choice.beats_baseline:
        return f"this measured {gain.value:.1%} less time a step than the default {_range(gain)}:"
    if len(choice.candidates) == 1:
        return "keep the default: no cap gives other buckets."
    if rounds < MIN_PAIRS:
        return f"keep the default for now: it takes {MIN_PAIRS} rounds or more to show a gain."
    finding = f"the default is as good, as far as {rounds} rounds can tell."
    predictions = [time_s for one in choice.candidates if (time_s := one.facts.predicted_s)]
    if choice.baseline and (default_s := choice.baseline.facts.predicted_s):
        most = 1 - min(predictions) / default_s
        finding += f" No cap is predicted to save more than {most:.1%}."
    if gain and gain.value >= TUNING_GAIN_WORTH_A_LOOK:
        finding += (
            f" {_cap_argument(choice.best.case)} looked {gain.value:.1%} quicker "
            f"{_range(gain)}; more --iters narrow that."
        )
    return finding


def _finding(choice: Choice, untuned: str, pick: str) -> str:
    best, baseline, gain = choice.best, choice.baseline, choice.gain
    time = format_seconds(median_s(best)) + " a step" * best.case.is_step
    if len(choice.candidates) == 1:
        return f"only {untuned if baseline else pick} has a result ({time})"
    if baseline is None:
        tied = f", in a tie with {counted(len(choice.ties), 'other')}" if choice.ties else ""
        return f"{pick} is best at {time}{tied}; there is no result for {untuned} to compare"
    if baseline.group != best.group and baseline not in choice.ties:
        return (
            f"{pick} exposes the least communication, but did not take turns with {untuned}; "
            "run just those two to measure its gain"
        )
    if gain and choice.beats_baseline:
        return f"{pick} is best: it takes {gain.value:.1%} less time than {untuned} {_range(gain)}"
    rounds = _rounds(best)
    doubt = ""
    if rounds < MIN_PAIRS:
        doubt = f", but it takes {MIN_PAIRS} rounds or more to tell"
    elif gain and gain.value >= GAIN_WORTH_A_LOOK:
        doubt = f"; {pick} looked {gain.value:.0%} quicker, and more --iters would settle that"
    return f"nothing measurably beats {untuned} ({counted(rounds, 'round')}){doubt}"


def _ranking(choice: Choice) -> str:
    best, rival = choice.best, choice.rival
    time = format_seconds(median_s(best))
    if rival is None:
        return f"a step takes {time}"
    names = cap_name(best.case), cap_name(rival.case)
    if lead := choice.proven_lead:
        return (
            f"the best is {names[0]}, at {time} a step: {lead.value:.1%} less time than {names[1]} "
            f"{_range(lead)}"
        )
    return (
        f"{names[0]} took {time} a step, and {counted(_rounds(best), 'round')} cannot show that "
        f"it beats {names[1]} ({format_seconds(median_s(rival))})"
    )


def _range(gain: Estimate) -> str:
    return f"(95% interval {gain.lo:.1%} to {gain.hi:.1%})"


def _rounds(result: CaseResult) -> int:
    return int(result.samples["time_s"].shape[1])
