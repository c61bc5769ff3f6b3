"""`tune`'s table, and the settings that it recommends."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

from commbench.analysis.ratios import Ratios
from commbench.analysis.statistics import Estimate
from commbench.analysis.summary import typical_row
from commbench.benchmarks.ddp.summary import DdpSummary, ddp_call
from commbench.benchmarks.tune.spec import TuneCase
from commbench.core.case import Case
from commbench.core.metric import Metric, recorded
from commbench.render.table_row import Columns
from commbench.render.verdict import Verdict, less_time
from commbench.text.numbers import format_seconds, percent
from commbench.text.table import Column
from commbench.text.wording import joined, listed
from commbench.tuning.verdict import advice

# A prediction error of this size is mentioned.
NOTABLE_ERROR = 0.15
_SHORT_NAMES = {"bucket_view": "views", "static_graph": "static", "compress": "bf16"}
_CONDITIONS = {
    "bucket_view": "Bucket views need zero_grad(set_to_none=False).",
    "static_graph": "A static graph needs every step to use the same parameters.",
}


class TuneSummary(DdpSummary):
    case: TuneCase

    #: The seconds that compute loses per second of transfer. This and the next are null if the
    #: backward pass is too short to tell.
    compute_loss = recorded("facts.compute_loss")
    #: A large transfer's time during compute, divided by its time alone.
    transfer_slowdown = recorded("facts.transfer_slowdown")

    #: Whether this is the setting to use.
    @Metric(timed=False)
    def recommended(self) -> bool:
        return self.choice is not None and self.result is self.choice.recommended

    @cached_property
    def compression(self) -> Estimate | None:
        """What the compressed case saves over the same settings without compression."""
        if self.case.is_candidate or not self.choice:
            return None
        plain = replace(self.case, compress="none")
        others = (one for one in self.choice.candidates if one.case == plain)
        return Ratios(self.choice.candidates).saved(next(others, self.choice.best), self.result)

    #: On the compressed row, the fraction of time saved.
    compression_gain = Metric().of("compression.value")
    compression_gain_lo = Metric().of("compression.lo")
    compression_gain_hi = Metric().of("compression.hi")

    def tables(self) -> Sequence[Columns]:
        cls = type(self)
        changes: Column[TuneSummary] = Column("with", 12, _changes, left=True)
        remark: Column[TuneSummary] = Column("", 11, _remark)
        exposed = [cls.exposed_s] if self.case.measures_exposure else []
        return (
            (changes, cls.predicted_s, cls.time_s.titled("measured"), *exposed, remark),
            (changes, cls.buckets, cls.time_interval, cls.samples),
        )

    @property
    def sweep_note(self) -> str | None:
        if self.compute_loss is None or self.transfer_slowdown is None:
            return None
        return (
            f"While compute runs, a large transfer takes {self.transfer_slowdown:.2f} times as "
            f"long, and each second of transfer delays the compute by {self.compute_loss:.2f} s."
        )

    def warnings(self) -> Iterator[str]:
        yield from super().warnings()
        if self.case.compile:
            yield (
                "The simulation knows the transfers, and the gradients' order and times in eager "
                "mode. It cannot know how the compiler splits the graph at the buckets, so under "
                "--compile it only proposes caps; the advice rests on the measured, compiled steps."
            )
        elif self.predicted_s and abs(self.predicted_s / self.time_s - 1) > NOTABLE_ERROR:
            yield (
                f"Some predictions are over {NOTABLE_ERROR:.0%} from the measured time, so a "
                "better cap may have been missed; ddp-step times any caps."
            )

    def footnotes(self) -> Iterator[str]:
        yield (
            "predicted comes from a simulation, scaled to the compute speed of the measured steps' "
            "forward passes. It covers the cap alone. commbench plot draws it for every cap."
        )
        if self.predicted_s is None and not (self.case.changes or self.result.partial):
            yield "A prediction is missing where this torch made other buckets than the simulation."
        yield from super().footnotes()

    @classmethod
    def name_of(cls, case: Case) -> str:
        assert isinstance(case, TuneCase)
        changes = [case.labels[name] for name in case.changes]
        return super().name_of(case) + (f" with {listed(changes)}" if changes else "")

    @classmethod
    def verdicts(cls, sweeps: Sequence[Sequence[Self]]) -> list[Verdict]:
        verdicts = []
        for rows in sweeps:
            verdicts += super().verdicts([rows])
            verdicts += [Verdict(row._offer()) for row in rows if row.compression_gain is not None]
        return verdicts

    @classmethod
    def verdict(cls, rows: Sequence[Self]) -> Verdict:
        before = typical_row(rows)
        choice = before.choice
        assert choice
        if choice.baseline is None:
            return super().verdict(rows)
        sentences = [
            f"{before.exposure('the step with the default')}.",
            *advice(choice, cls.name_of),
        ]
        if not choice.beats_baseline:
            return Verdict(" ".join(sentences))
        after = next(row for row in rows if row.recommended)
        if after.exposed is not None:
            was, now = (format_seconds(row.exposed_s) for row in (before, after))
            sentences.append(f"Exposed communication goes from {was} to {now}.")
        sentences += (_CONDITIONS[name] for name in after.case.changes)
        return Verdict(" ".join(sentences), ddp_call(after.case))

    def _offer(self) -> str:
        gain = self.compression
        assert gain
        if gain.surely_positive:
            return (
                f"Separately, bf16_compress_hook takes {less_time(gain, 'no compression')}. It "
                "rounds the gradients and so changes the results: check that training converges."
            )
        change = f"{percent(abs(gain.value))} {'less' if gain.value > 0 else 'more'} time"
        return f"Compression, which changes the results, showed no proven gain: bf16 took {change}."


def _changes(row: TuneSummary) -> str:
    return joined(*map(_SHORT_NAMES.get, row.case.changes)).replace(", ", "+")


def _remark(row: TuneSummary) -> str:
    if row.recommended:
        return "recommended"
    if not row.case.is_candidate:
        return "lossy"
    return row.ranking_column.cell(row)


SUMMARY = TuneSummary
