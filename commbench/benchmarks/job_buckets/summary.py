"""Which bucket cap a user's DDP job should have."""

from collections.abc import Iterator, Sequence
from typing import Self

from commbench.analysis.findings import Finding, run_name
from commbench.analysis.summary import Columns, Summary, case_key
from commbench.analysis.verdict import Verdict, interval, less_time
from commbench.benchmarks.ddp.summary import cap_argument
from commbench.benchmarks.job_buckets.spec import TIMED_SCOPE, JobCapCase, JobCapFacts
from commbench.benchmarks.job_steps.summary import straggler_of
from commbench.core.metric import Metric, recorded
from commbench.text.numbers import format_bytes, format_seconds, percent
from commbench.text.table import Column
from commbench.text.wording import counted, few

# A smaller predicted or unproven gain is not worth a change.
NOTABLE_GAIN = 0.03
_CONFIRM = "commbench tune -- COMMAND measures it inside the job."


class JobCapSummary(Summary):
    case: JobCapCase
    facts: JobCapFacts
    is_benchmark = False

    bucket_cap_mb = case_key().of("case.bucket_cap_mb")
    buckets = Metric("buckets", timed=False)(lambda row: len(row.facts.transfer_bytes) or None)
    bucket_bytes = recorded("facts.bucket_bytes")
    predicted_overlap = recorded("facts.predicted_overlap")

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
            "n counts turns, each the mean of a few steps. predicted comes from a simulation of "
            "the profiled steps, and so includes the profiler's overhead."
        )

    @classmethod
    def conclusions(cls, sweeps: Sequence[Sequence[Self]]) -> list[Verdict]:
        return [
            _measured(rows) if rows[0].case.scope == TIMED_SCOPE else _predicted(rows)
            for rows in sweeps
        ]

    @classmethod
    def findings(cls, rows: Sequence[Self]) -> Iterator[Finding]:
        run = rows[0].run
        if rows[0].case.scope != TIMED_SCOPE and not straggler_of(run):
            best, gain = _predicted_best(rows)
            if gain >= NOTABLE_GAIN:
                message = f"In {run_name(run)}, {_predicted_gain(best, gain)}"
                yield Finding(
                    "bucket-size", tuple(run.hosts), message, _CONFIRM, False, (run.run_id,)
                )


def _remark(row: JobCapSummary) -> str:
    words = ["recommended" if row.recommended else row.ranking_column.cell(row)]
    return " " + ", ".join(filter(None, ["the script's" if row.case.in_use else "", *words]))


def _in_use(rows: Sequence[JobCapSummary]) -> JobCapSummary:
    return next((row for row in rows if row.case.in_use), rows[0])


def _setting(row: JobCapSummary) -> str:
    return "PyTorch's default buckets" if row.case.chunking == "default" else cap_argument(row.case)


def _predicted_best(rows: Sequence[JobCapSummary]) -> tuple[JobCapSummary, float]:
    best = min(rows, key=lambda row: row.predicted_s)
    return best, 1 - best.predicted_s / _in_use(rows).predicted_s


def _predicted_gain(best: JobCapSummary, gain: float) -> str:
    return f"a step is predicted to take {percent(gain)} less time with {_setting(best)}."


def _predicted(rows: Sequence[JobCapSummary]) -> Verdict:
    own, (best, gain) = _in_use(rows), _predicted_best(rows)
    sizes = own.bucket_bytes or ()
    span = " to ".join(dict.fromkeys(map(format_bytes, (min(sizes), max(sizes)))))
    text = f"DDP sends {counted(len(sizes), 'bucket')} of {span}, as with {_setting(own)}."
    if straggler_of(own.run):
        return Verdict(f"{text} Fix the straggler before changing them.")
    if gain < NOTABLE_GAIN:
        return Verdict(f"{text} No other size is predicted to save more than {percent(gain)}.")
    return Verdict(f"{text} By simulation, {_predicted_gain(best, gain)} {_CONFIRM}")


def _measured(rows: Sequence[JobCapSummary]) -> Verdict:
    own = _in_use(rows)
    choice, start = own.choice, f"A step takes {format_seconds(own.time_s)} with {_setting(own)}."
    assert choice
    best, rounds = (
        next(row for row in rows if row.result is choice.best),
        counted(choice.rounds, "round"),
    )
    if choice.gain and choice.beats_baseline:
        text = f"{start} With {_setting(best)}, it takes {less_time(choice.gain, 'that')}."
        argument = "" if best.case.chunking == "default" else f", {cap_argument(best.case)}"
        text += " For Hugging Face's Trainer, the argument is ddp_bucket_cap_mb."
        return Verdict(text, f"DistributedDataParallel(model{argument})")
    if len(rows) == 1:
        return Verdict(f"{start} Keep it: no cap gives other buckets.")
    if any(one.lo is None for one in choice.slowdowns.values()):
        return Verdict(f"{start} Keep it for now: showing a gain needs more than {rounds}.")
    tried = few(row.case.variant for row in rows if row is not own)
    text = f"{start} Keep it: in {rounds}, none of the caps {tried} was measurably faster."
    if choice.gain and choice.gain.value >= NOTABLE_GAIN:
        text += f" Unproven: {best.case.variant} looked {choice.gain.value:.1%} faster"
        text += f" {interval(choice.gain)}."
    return Verdict(text)


SUMMARY = JobCapSummary
