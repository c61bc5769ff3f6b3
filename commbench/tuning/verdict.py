"""Says whether to change DDP's settings, after `tune` has timed some."""

from collections.abc import Callable, Iterator

from commbench.analysis.choice import Choice
from commbench.core.case import Case
from commbench.render.verdict import interval, less_time
from commbench.text.numbers import percent
from commbench.text.wording import counted, joined
from commbench.tuning.caps import cap_argument

# A smaller predicted or unproven gain is not worth a change.
NOTABLE_GAIN = 0.03


def constructor_call(case: Case, *arguments: str) -> str:
    cap = cap_argument(case.chunk, case.size_bytes)
    return f"DistributedDataParallel({joined('model', cap, *arguments)})"


def advice(choice: Choice, name: Callable[[Case], str]) -> Iterator[str]:
    """The sentences that follow one about the setting in use, which is the baseline."""
    assert choice.baseline
    in_use, gain, rounds = name(choice.baseline.case), choice.gain, counted(choice.rounds, "round")
    if gain and choice.beats_baseline:
        yield f"The call below takes {less_time(gain, in_use)}."
    elif len(choice.candidates) == 1:
        yield "Keep that setting: no cap gives other buckets."
    elif any(one.lo is None for one in choice.slowdowns.values()):
        yield f"Keep that setting for now: showing a gain needs more than {rounds}."
    else:
        yield f"Keep that setting: nothing measurably beats {in_use} in {rounds}."
        if predicted_s := choice.baseline.facts.predicted_s:
            least_s = min(filter(None, (one.facts.predicted_s for one in choice.candidates)))
            yield f"No cap is predicted to save more than {percent(1 - least_s / predicted_s)}."
        if gain and gain.value >= NOTABLE_GAIN:
            best = name(choice.best.case)
            yield f"Unproven: {best} looked {gain.value:.1%} faster {interval(gain)}."
