"""`tune`'s table, and the setting that it recommends."""

from collections.abc import Iterator, Sequence

from commbench.analysis.choice import Choice
from commbench.analysis.statistics import MIN_PAIRS
from commbench.analysis.summary import Columns
from commbench.analysis.verdict import Verdict, interval, less_time
from commbench.benchmarks.ddp.summary import DdpSummary, cap_argument
from commbench.core.metric import Metric, Shown, recorded
from commbench.core.text import joined

# An unproven gain and a prediction error of these sizes are mentioned.
NOTABLE_GAIN, NOTABLE_ERROR = 0.03, 0.15
_SWITCH_ARGUMENTS = {
    "find_unused": "find_unused_parameters",
    "bucket_view": "gradient_as_bucket_view",
    "static_graph": "static_graph",
}


class TuneSummary(DdpSummary):
    compute_loss = recorded("facts.compute_loss")
    transfer_slowdown = recorded("facts.transfer_slowdown")

    @Metric("", 11, lambda is_it: "recommended" if is_it else "", Shown.MARKDOWN, timed=False)
    def recommended(self) -> bool:
        return self.choice is not None and self.result is self.choice.recommended

    def tables(self) -> Sequence[Columns]:
        cls = type(self)
        times = cls.predicted_s, cls.time_s.titled("measured"), cls.time_interval
        return [(cls.buckets, *times, cls.samples, cls.recommended)]

    @property
    def sweep_note(self) -> str | None:
        if self.compute_loss is None or self.transfer_slowdown is None:
            return None
        return (
            f"While compute runs, a large transfer takes {self.transfer_slowdown:.2f} times as "
            f"long, and each second of transfer delays the compute by {self.compute_loss:.2f} s."
        )

    def footnotes(self) -> Iterator[str]:
        yield (
            "predicted comes from a simulation, scaled to the compute speed of the measured steps' "
            "forward passes."
        )
        if self.predicted_s is None:
            yield "A prediction is missing where this torch made other buckets than the simulation."
        elif abs(self.predicted_s / self.time_s - 1) > NOTABLE_ERROR:
            yield (
                f"Some predictions are over {NOTABLE_ERROR:.0%} from the measured time, so a "
                "better cap may have been missed; ddp-step times any caps."
            )
        yield from super().footnotes()

    @classmethod
    def verdict(cls, choice: Choice) -> Verdict:
        case, gain = choice.best.case, choice.gain
        if choice.baseline is None:
            return super().verdict(choice)
        if gain and choice.beats_baseline:
            switches = (
                f"{name}=True" for key, name in _SWITCH_ARGUMENTS.items() if getattr(case, key)
            )
            code = f"DistributedDataParallel({joined('model', cap_argument(case), *switches)})"
            return Verdict(f"a step with this setting took {less_time(gain, 'the default')}:", code)
        if len(choice.candidates) == 1:
            return Verdict("keep the default: no cap gives other buckets.")
        if choice.rounds < MIN_PAIRS:
            return Verdict(
                f"keep the default for now: showing a gain needs --iters {MIN_PAIRS} or more."
            )
        finding = f"the default is as good, as far as {choice.rounds} iterations can tell."
        if default_s := choice.baseline.facts.predicted_s:
            least_s = min(filter(None, (one.facts.predicted_s for one in choice.candidates)))
            finding += f" No cap is predicted to save more than {1 - least_s / default_s:.1%}."
        if gain and gain.value >= NOTABLE_GAIN:
            finding += (
                f" {cap_argument(case)} looked {gain.value:.1%} faster {interval(gain)}; more "
                "--iters would narrow that."
            )
        return Verdict(finding)


SUMMARY = TuneSummary
