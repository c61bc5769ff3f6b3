"""The columns and sentences that the rows of all benchmarks share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import ClassVar, Self, cast

from commbench.analysis.choice import SLOWER, sweeps_of
from commbench.analysis.launches import pooled
from commbench.analysis.summary import Summary, summarize_sweep, summarize_sweeps
from commbench.core.case import Case
from commbench.core.grouping import group_by
from commbench.core.results import Run
from commbench.render.table_row import Columns, TableRow
from commbench.render.verdict import Verdict
from commbench.text.numbers import format_seconds, percent
from commbench.text.table import Column

Sweeps = Sequence[Sequence["BenchmarkRow"]]


def _time_interval(row: Summary) -> str | None:
    if row.time_lo_s is None:
        return None
    below, above = 1 - row.time_lo_s / row.time_s, row.time_hi_s / row.time_s - 1
    digits = 1 if max(below, above) < 0.0995 else 0
    return f"-{below:.{digits}%}/+{above:.{digits}%}"


def _overlap_interval(row: Summary) -> str | None:
    if row.overlap_lo is None or not row.has_telling_overlap:
        return None
    return f"{100 * row.overlap_lo:z.0f}..{row.overlap_hi:z.0%}"


def _overlap(row: Summary) -> str | None:
    if row.overlap is None or row.comm_negligible:
        return None
    mark = "?" if row.overlap_uncertain else " "
    return f"{row.overlap:z.0%}{mark}" if row.has_telling_overlap else mark


def _ranking(row: Summary) -> str:
    return f"+{percent(row.slowdown)}" if row.ranking == SLOWER else row.ranking or ""


class BenchmarkRow(Summary, TableRow):
    """Each benchmark subclasses it with its own metrics, tables and verdicts."""

    # What the best case is compared with.
    baseline_name: ClassVar[str] = ""
    # The traits that a plot names only if its curves differ in them.
    quiet_traits: ClassVar[tuple[str, ...]] = ()

    # Columns that combine several keys.
    link_column: Column[BenchmarkRow] = Column(
        "link", 8, lambda row: row.marked(row.case.link), left=True
    )
    time_interval = Column("95% CI", 11, _time_interval)
    marked_overlap = Column("overlap", 7, _overlap)
    overlap_interval = Column("95% CI", 11, _overlap_interval)
    ranking_column: Column[BenchmarkRow] = Column("", 7, _ranking)

    @property
    def status_name(self) -> str:
        return "WRONG" if self.result.status == "wrong" else self.result.status

    @property
    def problem(self) -> str:
        return "" if self.status == "ok" else f"{self.status_name}: {self.reason}"

    @property
    def lone_problem(self) -> str | None:
        """A log may fail before it names a size."""
        is_lone = self.run.is_imported and self.problem and not self.case.size_bytes
        return f"{self.case.benchmark} {self.problem}" if is_lone else None

    def marked(self, text: str) -> str:
        return f"{text}*" if self.case.emulated else text

    def naming_columns(self, width: int = 9) -> Columns:
        return self.link_column, Column(self.case.axis_title, width, lambda row: row.case.variant)

    @property
    def section(self) -> Case:
        return self.case.sweep_key()

    def heading(self) -> list[str]:
        return [self.section.title]

    @property
    def is_listed(self) -> bool:
        return not self.result.predicted_only

    @property
    def detail(self) -> str | None:
        return self.time_p99_s and f"99th percentile: {format_seconds(self.time_p99_s)}"

    def row_notes(self) -> Iterator[str]:
        if self.late_rank is not None:
            late = f"rank {self.late_rank} arrived {format_seconds(self.late_s)} late"
            transfer_s = self.transfer_s
            yield f"{late}; the transfer took {format_seconds(transfer_s)}" if transfer_s else late

    @staticmethod
    def overview(runs: Sequence[Run]) -> list[str]:
        """What compares its results with those of other runs that are shown with them."""
        return []

    @classmethod
    def verdicts(cls, sweeps: Sequence[Sequence[Self]]) -> list[Verdict]:
        """Each sweep has at least one row that was timed."""
        raise NotImplementedError

    def exposure(self, whole: str) -> str:
        """The start of a verdict. `whole` names what `time_s` is the time of."""
        time = format_seconds(self.time_s)
        if self.exposed is None:
            return f"{whole} takes {time}"
        if self.comm_negligible:
            alone = format_seconds(self.comm_s)
            return (
                f"{whole} takes {time}, and communication is negligible: the transfers take {alone}"
            )
        if self.exposed_s <= 0:
            return f"{whole} takes {time}, and communication adds nothing measurable"
        text = (
            f"{whole} takes {time}, and communication adds {format_seconds(self.exposed_s)} to it "
            f"({percent(self.exposed_share)})"
        )
        if self.overlap is None:
            return text
        if self.overlap_uncertain:
            return f"{text}. The overlap is too uncertain to state"
        hidden = f"{min(self.overlap, 1):.0%}" if self.overlap >= 0.005 else "none"
        return f"{text}. Compute hides {hidden} of the transfer time"

    @property
    def traits(self) -> dict[str, str | None]:
        """What tells its curve from others in a plot."""
        case = self.case
        return {
            "subject": case.subject if case.size_bytes else None,
            "variant": case.variant_name if case.size_bytes else None,
            "link": f"{case.link} (emulated)" if case.emulated else "native link",
            "group": None if case.group_index is None else f"group {case.group_index}",
            "shape": None,
            "dtype": case.dtype,
            **case.labels,
        }

    @property
    def highlight(self) -> tuple[str, str] | None:
        """The legend entry and the marker of a point that stands out on the swept axis."""
        return (self.case.variant_name, "o") if self.case.chunking == "none" else None


def shown_sweeps(run: Run) -> Sweeps:
    return cast(Sweeps, summarize_sweeps(run))


def verdicts(run: Run) -> list[Verdict]:
    sweeps = summarize_sweeps(run)
    if any(result.case.has_row_per_group for result in run.results):
        sweeps = [summarize_sweep(run, sweep) for sweep in sweeps_of(pooled(run.results))]
    timed = (rows for rows in cast(Sweeps, sweeps) if rows[0].choice)
    by_type = group_by(timed, lambda rows: rows[0].__class__.__name__).values()
    return [one for own in by_type for one in own[0][0].verdicts(own)]
