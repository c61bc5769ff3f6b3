"""Which bucket cap a user's DDP job should have."""

from collections.abc import Iterator, Sequence
from typing import Self

from commbench.analysis.row import case_key
from commbench.analysis.summary import typical_row
from commbench.core.case import Case
from commbench.core.metric import Metric, recorded
from commbench.jobs.tune.spec import JobCapCase, JobCapFacts
from commbench.render.benchmark_row import BenchmarkRow
from commbench.render.table_row import Columns
from commbench.render.verdict import Verdict
from commbench.text.numbers import format_seconds
from commbench.text.table import Column
from commbench.tuning.caps import cap_setting
from commbench.tuning.verdict import advice, constructor_call


class JobCapSummary(BenchmarkRow):
    case: JobCapCase
    facts: JobCapFacts

    #: A cap that was timed in the job, and its buckets.
    bucket_cap_mb = case_key().of("case.bucket_cap_mb")
    buckets = Metric("buckets", timed=False)(lambda row: len(row.facts.transfer_bytes) or None)
    bucket_bytes = recorded("facts.bucket_bytes")

    #: Whether it is proven faster than the script's own cap, which has `in_use`.
    @Metric(timed=False)
    def recommended(self) -> bool:
        return self.choice is not None and self.result is self.choice.recommended

    def naming_columns(self, width: int = 9) -> Columns:
        return [Column("cap", width, lambda row: row.case.variant)]

    def tables(self) -> Sequence[Columns]:
        cls = type(self)
        time = cls.time_s.titled("measured"), cls.time_interval, cls.samples
        return [(cls.buckets, cls.predicted_s, *time, Column("", 0, _remark, left=True))]

    def row_notes(self) -> Iterator[str]:
        if self.case.uneven_bytes:
            yield self.case.variant_name

    def warnings(self) -> Iterator[str]:
        yield from self.facts.caveats or ()

    def footnotes(self) -> Iterator[str]:
        yield (
            "n counts turns, each the mean of a few steps. A predicted time comes from a "
            "simulation of the profiled steps."
        )

    @classmethod
    def verdicts(cls, sweeps: Sequence[Sequence[Self]]) -> list[Verdict]:
        own = typical_row(sweeps[0])
        assert own.choice
        setting = cap_setting(own.case.chunk, own.case.size_bytes)
        text = f"A step takes {format_seconds(own.time_s)} with {setting}. "
        text += " ".join(advice(own.choice, setting_name))
        if not own.choice.beats_baseline:
            return [Verdict(text)]
        text += " For Hugging Face's Trainer, the argument is ddp_bucket_cap_mb."
        return [Verdict(text, constructor_call(own.choice.best.case))]


def setting_name(case: Case) -> str:
    return "the script's setting" if case.is_baseline else case.variant_name


def _remark(row: JobCapSummary) -> str:
    words = ["recommended" if row.recommended else row.ranking_column.cell(row)]
    return " " + ", ".join(filter(None, ["the script's" if row.case.in_use else "", *words]))


SUMMARY = JobCapSummary
