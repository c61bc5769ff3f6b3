"""One row of results per case, derived from the raw samples. docs/results.md defines the keys."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any, ClassVar

import numpy as np

from commbench.analysis.arrival import Arrival, arrival
from commbench.analysis.choice import Choice, choose_best, reported_sweeps, sweeps_of
from commbench.analysis.launches import case_time, pooled
from commbench.analysis.overlap import (
    WIDE_OVERLAP_INTERVAL,
    exposed_by_round,
    overlap_by_round,
    slowest,
)
from commbench.analysis.statistics import Estimate, median
from commbench.analysis.verdict import Verdict
from commbench.core.case import Case, Facts
from commbench.core.grouping import group_by
from commbench.core.metric import Metric, Shown, metrics_of, recorded
from commbench.core.plan import World
from commbench.core.registry import benchmarks, case_settings
from commbench.core.results import CaseResult, Run
from commbench.core.settings import settings_of
from commbench.core.table import ABSENT, Column
from commbench.core.text import wrapped
from commbench.core.units import format_seconds

Columns = Sequence[Column[Any]]


def seconds(title: str, shown: Shown = Shown.JSON, width: int = 7, timed: bool = True) -> Metric:
    return Metric(title, width, format_seconds, shown, timed)


def case_key() -> Metric:
    """A metric that says which case a row is of, as a setting does."""
    return Metric(shown=Shown.MARKDOWN, timed=False, names_case=True)


def _time_interval(row: Summary) -> str | None:
    if row.time_lo_s is None:
        return None
    below, above = 1 - row.time_lo_s / row.time_s, row.time_hi_s / row.time_s - 1
    digits = 1 if max(below, above) < 0.0995 else 0
    return f"-{below:.{digits}%}/+{above:.{digits}%}"


def _overlap_interval(row: Summary) -> str | None:
    return None if row.overlap_lo is None else f"{100 * row.overlap_lo:z.0f}..{row.overlap_hi:z.0%}"


def _overlap(row: Summary) -> str | None:
    mark = "?" if row.overlap_uncertain else " "
    return None if row.overlap is None else f"{row.overlap:z.0%}{mark}"


def _ranking(row: Summary) -> str:
    return "best" if row.best else "tie" if row.ties_best else ""


class Summary:
    """Each benchmark subclasses it with its own metrics, tables and conclusions.

    Every setting and metric of every benchmark can be read, and is None where it does not apply.
    """

    # What the best case is compared with.
    baseline_name: ClassVar[str] = ""
    # The traits that a plot names only if its curves differ in them.
    quiet_traits: ClassVar[tuple[str, ...]] = ()

    def __init__(self, run: Run, result: CaseResult, choice: Choice | None) -> None:
        self.run, self.result, self.choice = run, result, choice
        self.case: Case = result.case
        self.facts: Facts = result.facts

    def __getattr__(self, name: str) -> Any:
        if name not in summary_keys():
            raise AttributeError(name)
        return self.settings.get(name)

    @cached_property
    def settings(self) -> dict[str, Any]:
        unknown = {"pin": None, "threads": None} if self.run.is_imported else {}
        return self.case.settings | vars(self.run.world) | unknown

    def as_dict(self) -> dict[str, Any]:
        own = {key: getattr(self, key) for key in metrics_of(type(self))}
        return summary_keys() | self.settings | own

    run_id = recorded("run.run_id", Shown.MARKDOWN)
    label = recorded("run.label", Shown.MARKDOWN)
    source = Metric(shown=Shown.MARKDOWN, timed=False)(lambda row: row.run.source_of(row.result))
    started_at = Metric(timed=False)(lambda row: row.run.started_at.isoformat(timespec="seconds"))
    run_outcome = recorded("run.outcome")
    suite = recorded("run.suite")
    log = recorded("run.log", Shown.MARKDOWN)
    hosts = case_key()(lambda row: len(row.run.hosts) or None)
    env = case_key()(lambda row: row.run.env or None)
    statistic = Metric(timed=False, names_case=True).of("run.statistic")
    emulated = case_key().of("case.emulated")
    status = recorded("result.status", Shown.MARKDOWN)
    reason = recorded("result.reason", Shown.MARKDOWN)
    steal_share = recorded("facts.steal_share")
    expect_bit_s = recorded("run.expect_bit_s")

    @Metric(timed=False)
    def checked(self) -> bool | None:
        return self.facts.checked if self.run.is_imported else bool(self.result.samples)

    @Metric(timed=False)
    def group_ranks(self) -> tuple[int, ...] | None:
        index = self.case.group_index
        return None if index is None else tuple(self.run.groups_of(self.case)[index])

    @Metric(shown=Shown.MARKDOWN, timed=False)
    def group_hosts(self) -> tuple[str, ...] | None:
        ranks = self.group_ranks or ()
        return tuple(dict.fromkeys(self.run.ranks[rank].host for rank in ranks)) or None

    @Metric(timed=False)
    def launches(self) -> int:
        return len(self.result.launch_rounds) or int(self.result.has_times)

    @Metric("n", 4, lambda count: str(count or ABSENT), Shown.MARKDOWN, timed=False)
    def samples(self) -> int:
        result = self.result
        return result.samples["time_s"].shape[1] if result.has_times and result.samples else 0

    @cached_property
    def time(self) -> Estimate:
        return case_time(self.result)

    time_s = seconds("time", Shown.REPORT).of("time.value")
    time_lo_s = Metric(shown=Shown.MARKDOWN).of("time.lo")
    time_hi_s = Metric(shown=Shown.MARKDOWN).of("time.hi")
    predicted_s = seconds("predicted", Shown.REPORT, timed=False).of("facts.predicted_s")

    def median_of(self, name: str) -> float | None:
        samples = self.result.samples
        return float(np.median(slowest(samples, name))) if name in samples else None

    @property
    def message(self) -> tuple[int, float] | None:
        """The size and the time of its transfers alone, if they can be compared with a rate."""
        return None

    @Metric("expected", 10, "{:.1%}".format, Shown.REPORT)
    def expect_share(self) -> float | None:
        if not (self.expect_bit_s and self.message and self.world_size > 1):
            return None
        size_bytes, time_s = self.message
        return float(
            8 * size_bytes * self.case.bus_factor(self.world_size) / time_s / self.expect_bit_s
        )

    @cached_property
    def arrival(self) -> Arrival | None:
        return arrival(self.result)

    skew_s = Metric().of("arrival.skew_s")
    # With compute in the time, the rest of it is not transfer time.
    transfer_s = Metric()(
        lambda row: None if row.case.measures_overlap else row.arrival and row.arrival.transfer_s
    )
    late_s = Metric().of("arrival.late_s")

    @Metric(shown=Shown.MARKDOWN)
    def late_rank(self) -> int | None:
        index = self.arrival.late_row if self.arrival else None
        return index if index is None or not self.group_ranks else int(self.group_ranks[index])

    compute_flop = recorded("facts.compute_flop")
    compute_s = seconds("compute")(lambda row: row.median_of("compute_s"))
    comm_s = seconds("comm")(lambda row: row.median_of("comm_s"))

    # The only time that can be negative, so its column is wider.
    @seconds("exposed", Shown.REPORT, width=8)
    def exposed_s(self) -> float | None:
        # A single rank has no communication to hide.
        if not self.case.measures_exposure or self.world_size == 1:
            return None
        return float(np.median(exposed_by_round(self.result.samples)))

    @cached_property
    def overlap_estimate(self) -> Estimate | None:
        is_measured = self.case.measures_overlap and self.world_size > 1
        return median(overlap_by_round(self.result.samples)) if is_measured else None

    overlap = Metric("overlap", 7, "{:z.0%}".format, Shown.REPORT).of("overlap_estimate.value")
    overlap_lo = Metric(shown=Shown.MARKDOWN).of("overlap_estimate.lo")
    overlap_hi = Metric(shown=Shown.MARKDOWN).of("overlap_estimate.hi")
    overlap_uncertain = Metric(shown=Shown.MARKDOWN)(
        lambda row: (
            row.overlap_estimate and bool(row.overlap_estimate.width > WIDE_OVERLAP_INTERVAL)
        )
    )

    @cached_property
    def multi_choice(self) -> Choice | None:
        return self.choice if self.choice and len(self.choice.candidates) > 1 else None

    @cached_property
    def gain_estimate(self) -> Estimate | None:
        return self.choice.gain if self.choice and self.best else None

    best = Metric(shown=Shown.MARKDOWN)(
        lambda row: row.multi_choice and row.result is row.multi_choice.best
    )
    ties_best = Metric(shown=Shown.MARKDOWN)(
        lambda row: row.multi_choice and row.result in row.multi_choice.ties
    )
    gain = Metric().of("gain_estimate.value")
    gain_lo = Metric().of("gain_estimate.lo")
    gain_hi = Metric().of("gain_estimate.hi")

    # Columns that combine several keys.
    link_column: Column[Summary] = Column("link", 8, lambda row: row.marked(row.link), left=True)
    time_interval = Column("95% CI", 11, _time_interval)
    marked_overlap = Column("overlap", 7, _overlap)
    overlap_interval = Column("95% CI", 11, _overlap_interval)
    ranking: Column[Summary] = Column("", 4, _ranking)

    @property
    def status_name(self) -> str:
        return "WRONG" if self.result.status == "wrong" else self.result.status

    def marked(self, text: str) -> str:
        return f"{text}*" if self.case.emulated else text

    def naming_columns(self, width: int = 9) -> Columns:
        """What a row shows even if it has no results."""
        return self.link_column, Column(self.case.axis_title, width, lambda row: row.case.variant)

    def tables(self) -> Sequence[Columns]:
        """The columns of each table, after the naming ones. Each must fit 80 characters."""
        raise NotImplementedError

    @property
    def section(self) -> Case:
        """Consecutive sweeps with the same one continue one table."""
        return self.case.sweep_key()

    def heading(self) -> list[str]:
        return wrapped(self.section.title, indent="  ")

    def row_notes(self) -> Iterator[str]:
        if self.late_rank is not None:
            late = f"rank {self.late_rank} arrived {format_seconds(self.late_s)} late"
            transfer_s = self.transfer_s
            yield f"{late}; the transfer took {format_seconds(transfer_s)}" if transfer_s else late

    @property
    def sweep_note(self) -> str | None:
        """What was measured once for the whole sweep."""
        return None

    def footnotes(self) -> Iterator[str]:
        """Those that are particular to the benchmark, for a row that was timed."""
        yield from ()

    @classmethod
    def closing_lines(cls, run: Run) -> list[str]:
        """What can be printed only once all sweeps have finished."""
        return []

    @classmethod
    def verdicts(cls, choices: Sequence[Choice]) -> list[Verdict]:
        raise NotImplementedError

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

    def unproven_against(self, choice: Choice) -> str | None:
        """What the best case has not been shown to beat."""
        is_proven = choice.beats_baseline or choice.baseline in (None, choice.best)
        return None if is_proven else self.baseline_name


@cache
def summary_type(benchmark: str) -> type[Summary]:
    kind: type[Summary] = next(benchmarks()[benchmark].modules("summary")).SUMMARY
    return kind


@cache
def all_metrics() -> dict[str, Metric]:
    return {k: one for name in benchmarks() for k, one in metrics_of(summary_type(name)).items()}


@cache
def summary_keys() -> dict[str, None]:
    """The keys of `--format json`, in order."""
    named = ("benchmark", "run_id", "label", "source")
    return dict.fromkeys([*named, *settings_of(World), *case_settings(), *all_metrics()])


def naming_keys() -> list[str]:
    """The keys that say which case a row is of."""
    declared = settings_of(World) | case_settings()
    keys = {name for name, setting in declared.items() if setting.compared}
    keys |= {name for name, metric in all_metrics().items() if metric.names_case}
    keys |= {"size_bytes", "chunking", "chunk_bytes", "group_index"}
    return [key for key in summary_keys() if key in keys]


def markdown_keys() -> list[str]:
    main = {name for name, metric in all_metrics().items() if metric.shown >= Shown.MARKDOWN}
    keys = main | set(naming_keys()) - {"statistic", *settings_of(World)}
    return [key for key in summary_keys() if key in {*keys, "backend", "world_size"}]


def summary_rows(runs: Iterable[Run]) -> list[dict[str, Any]]:
    return [row.as_dict() for run in runs for row in summarize_run(run)]


def summarize_run(run: Run) -> list[Summary]:
    return [row for sweep in summarize_sweeps(run) for row in sweep]


def summarize_sweeps(run: Run) -> list[list[Summary]]:
    if Summary not in run.derived:
        run.derived[Summary] = [summarize_sweep(run, sweep) for sweep in reported_sweeps(run)]
    return list(run.derived[Summary])


def summarize_sweep(run: Run, sweep: Sequence[CaseResult]) -> list[Summary]:
    kind, choice = summary_type(sweep[0].case.benchmark), choose_best(sweep)
    return [kind(run, result, choice) for result in sweep]


def verdicts(run: Run) -> list[Verdict]:
    choices = filter(None, map(choose_best, sweeps_of(pooled(run.results))))
    by_name = group_by(choices, lambda choice: choice.best.case.benchmark)
    return [one for name, own in by_name.items() for one in summary_type(name).verdicts(own)]
