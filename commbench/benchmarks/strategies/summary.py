"""The tables and the conclusion of a strategy other than DDP."""

from collections.abc import Iterator, Sequence

from commbench.benchmarks.steps.summary import StepSummary
from commbench.benchmarks.strategies.overview import overview_lines
from commbench.core.metric import Metric
from commbench.render.table_row import Columns
from commbench.text.numbers import format_bytes
from commbench.text.table import Column


def _traffic(row: StepSummary) -> str | None:
    sent, calls = row.sent_by_collective or {}, row.calls_by_collective
    return "\n".join(f"{name} {format_bytes(sent[name])} ({calls[name]})" for name in sent) or None


class StrategySummary(StepSummary):
    #: The reason for each figure that the row lacks.
    absent = Metric()(lambda row: row.absence_reasons())

    def absence_reasons(self) -> dict[str, str]:
        """Why it lacks results that a DDP step has."""
        reasons = {"timeline_overlap": "its transfers are not timed individually"}
        if self.world.world_size == 1:
            reasons |= dict.fromkeys(("exposed_s", "overlap"), "a single rank sends nothing")
        return reasons

    def naming_columns(self, width: int = 11) -> Columns:
        return super().naming_columns(width)

    def tables(self) -> Sequence[Columns]:
        cls = type(self)
        step = cls.time_s.titled("step"), cls.time_interval
        return (
            (*step, cls.exposed_s, cls.exposed_share, cls.peak_memory_bytes, cls.ranking_column),
            self.breakdown_columns(),
            (cls.samples_per_s, cls.samples),
            (cls.sent_bytes, Column("by collective (calls)", 0, _traffic, left=True)),
        )

    def breakdown_columns(self) -> Columns:
        cls = type(self)
        return cls.compute_s, cls.comm_s, cls.marked_overlap, cls.overlap_interval

    overview = staticmethod(overview_lines)

    def footnotes(self) -> Iterator[str]:
        yield from super().footnotes()
        if self.world.backend == "gloo" and "reduce-scatter" in (self.sent_by_collective or {}):
            yield "Gloo implements reduce-scatter as an all-reduce, so it really sends twice that."
        if reason := self.absent.get("overlap"):
            yield f"Overlap is not reported: {reason}."


SUMMARY = StrategySummary
