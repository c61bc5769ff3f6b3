"""One row of results per case, derived from the raw samples. docs/results.md defines the keys."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import numpy as np

from commbench.analysis.arrival import Arrival, arrival
from commbench.analysis.choice import SLOWER, Choice, choose_best, reported_sweeps, sweeps_of
from commbench.analysis.launches import case_time, pooled
from commbench.analysis.overlap import WIDE_OVERLAP_INTERVAL, exposed_time, overlap_of, slowest
from commbench.analysis.ratios import are_paired
from commbench.analysis.statistics import Estimate
from commbench.analysis.verdict import Verdict
from commbench.core.case import Case, Facts
from commbench.core.grouping import group_by
from commbench.core.metric import Metric, metrics_of, recorded
from commbench.core.plan import World
from commbench.core.platforms import platforms
from commbench.core.registry import benchmarks, case_settings
from commbench.core.results import ENQUEUE, CaseResult, Run
from commbench.core.settings import settings_of
from commbench.text.numbers import format_seconds, percent
from commbench.text.table import ABSENT, Column

if TYPE_CHECKING:
    from commbench.analysis.findings import Finding

Columns = Sequence[Column[Any]]
# Communication that takes less of the time than this is not worth hiding.
NEGLIGIBLE_SHARE = 0.02


Row = TypeVar("Row", bound="Summary")


def seconds(title: str, width: int = 7, timed: bool = True) -> Metric:
    return Metric(title, width, format_seconds, timed)


def case_key() -> Metric:
    """A metric that says which case a row is of, as a setting does."""
    return Metric(timed=False, names_case=True)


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


class Summary:
    """Each benchmark subclasses it with its own metrics, tables and conclusions."""

    # What the best case is compared with.
    baseline_name: ClassVar[str] = ""
    # The traits that a plot names only if its curves differ in them.
    quiet_traits: ClassVar[tuple[str, ...]] = ()
    # False for what was observed in a user's job, where no benchmark chose the samples.
    is_benchmark: ClassVar[bool] = True

    def __init__(self, run: Run, result: CaseResult, choice: Choice | None) -> None:
        self.run, self.result, self.choice = run, result, choice
        self.case: Case = result.case
        self.facts: Facts = result.facts
        self.world = run.world

    @cached_property
    def settings(self) -> Mapping[str, Any]:
        return _settings(self.case, self.run.world, self.run.is_imported)

    def value(self, key: str) -> Any:
        """What its JSON row has under that key."""
        if key in metrics_of(type(self)):
            return getattr(self, key)
        return self.settings[key] if key in self.settings else summary_keys()[key]

    def as_dict(self) -> dict[str, Any]:
        own = {key: getattr(self, key) for key in metrics_of(type(self))}
        return {**summary_keys(), **self.settings, **own}

    run_id = recorded("run.run_id")
    label = recorded("run.label")
    source = Metric(timed=False)(lambda row: row.run.source_of(row.result))
    started_at = Metric(timed=False)(lambda row: row.run.started_at.isoformat(timespec="seconds"))
    run_outcome = recorded("run.outcome")
    elapsed_s = recorded("run.elapsed_s")
    variant = recorded("case.variant_name")
    suite = recorded("run.suite")
    log = recorded("run.log")
    hosts = case_key()(lambda row: len(row.run.hosts) or None)
    env = case_key()(lambda row: row.run.env or None)
    statistic = Metric(timed=False, names_case=True).of("run.statistic")
    emulated = case_key().of("case.emulated")
    status = recorded("result.status")
    reason = recorded("result.reason")
    steal_share = recorded("facts.steal_share")
    busy_share = Metric(timed=False)(lambda row: max(row.facts.busy_shares or (), default=None))
    passes = Metric(timed=False)(lambda row: len(row.facts.pass_rounds or ()) or None)
    expect_platform = recorded("run.expect_platform")

    @Metric(timed=False)
    def expect_bit_s(self) -> int | None:
        """A platform's figure holds only for its own collective and layout."""
        run, platform = self.run, platforms().get(self.run.expect_platform or "")
        if platform and platform.has_layout(
            len(run.hosts), self.case.ranks_in(self.world.world_size)
        ):
            return (
                int(8e9 * platform.busbw_gb_s)
                if self.case.benchmark == platform.collective
                else None
            )
        return run.expect_bit_s

    @Metric(timed=False)
    def checked(self) -> bool | None:
        if self.run.is_imported or not self.is_benchmark:
            return self.facts.checked
        return bool(self.result.samples) and not self.result.partial

    @Metric(timed=False)
    def group_ranks(self) -> tuple[int, ...] | None:
        index = self.case.group_index
        return None if index is None else tuple(self.run.groups_of(self.case)[index])

    @Metric(timed=False)
    def group_hosts(self) -> tuple[str, ...] | None:
        ranks = self.group_ranks or ()
        return tuple(dict.fromkeys(self.run.ranks[rank].host for rank in ranks)) or None

    @Metric(timed=False)
    def launches(self) -> int:
        return len(self.result.launch_rounds) or int(self.result.has_times)

    @Metric("n", 4, lambda count: str(count or ABSENT), timed=False)
    def samples(self) -> int:
        result = self.result
        return result.samples["time_s"].shape[1] if result.has_times and result.samples else 0

    @cached_property
    def time(self) -> Estimate:
        return case_time(self.result)

    time_s = seconds("time").of("time.value")
    time_lo_s = Metric().of("time.lo")
    time_hi_s = Metric().of("time.hi")
    predicted_s = seconds("predicted", timed=False).of("facts.predicted_s")

    def median_of(self, name: str) -> float | None:
        samples = self.result.samples
        return float(np.median(slowest(samples, name))) if name in samples else None

    @property
    def message(self) -> tuple[int, float] | None:
        """The size and the time of its transfers alone, if they can be compared with a rate."""
        return None

    @Metric("expected", 8, "{:.1%}".format)
    def expect_share(self) -> float | None:
        if not (self.expect_bit_s and self.message and self.world.world_size > 1):
            return None
        size_bytes, time_s = self.message
        return float(
            8
            * size_bytes
            * self.case.bus_factor(self.world.world_size)
            / time_s
            / self.expect_bit_s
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

    @Metric()
    def late_rank(self) -> int | None:
        index = self.arrival.late_row if self.arrival else None
        return index if index is None or not self.group_ranks else int(self.group_ranks[index])

    enqueue_s = seconds("enqueue")(lambda row: row.median_of(ENQUEUE))
    tf32 = recorded("facts.tf32")
    compute_flop = recorded("facts.compute_flop")
    compute_s = seconds("compute")(lambda row: row.median_of("compute_s"))
    comm_s = seconds("comm")(lambda row: row.median_of("comm_s"))

    @cached_property
    def _timed_with(self) -> Sequence[CaseResult]:
        """The cases of its sweep that had the same rounds, and so the same noise."""
        others = self.choice.candidates if self.choice else ()
        return [one for one in others if one is not self.result and are_paired(one, self.result)]

    @cached_property
    def exposed(self) -> Estimate | None:
        # A single rank has no communication to hide.
        if not self.case.measures_exposure or self.world.world_size == 1:
            return None
        return exposed_time(self.result, self._timed_with)

    # The only time that can be negative, so its column is wider.
    exposed_s = seconds("exposed", width=8).of("exposed.value")
    exposed_lo_s = Metric().of("exposed.lo")
    exposed_hi_s = Metric().of("exposed.hi")
    exposed_share = Metric("of step", 7, "{:z.0%}".format)(
        lambda row: row.exposed and row.exposed_s / row.time_s
    )

    @Metric()
    def comm_negligible(self) -> bool | None:
        """The transfers alone are short, and DDP's copies or the like add nothing measurable."""
        if self.exposed is None or self.comm_s is None:
            return None
        least_s = self.exposed.value if self.exposed.lo is None else self.exposed.lo
        return bool(max(self.comm_s, least_s) < NEGLIGIBLE_SHARE * self.time_s)

    @cached_property
    def overlap_estimate(self) -> Estimate | None:
        is_measured = self.case.measures_overlap and self.world.world_size > 1
        return overlap_of(self.result, self._timed_with) if is_measured else None

    @property
    def has_telling_overlap(self) -> bool:
        """An uncertain figure that reaches far outside 0 to 100% is noise over a short time."""
        ends = filter(None, (self.overlap, self.overlap_lo, self.overlap_hi))
        is_noise = self.overlap_uncertain and not all(-0.5 <= end <= 1.5 for end in ends)
        return not (self.comm_negligible or is_noise)

    overlap = Metric("overlap", 7, "{:z.0%}".format).of("overlap_estimate.value")
    overlap_lo = Metric().of("overlap_estimate.lo")
    overlap_hi = Metric().of("overlap_estimate.hi")
    overlap_uncertain = Metric()(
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

    best = Metric()(lambda row: row.multi_choice and row.result is row.multi_choice.best)
    ties_best = Metric()(lambda row: row.multi_choice and row.result in row.multi_choice.ties)

    @Metric()
    def ranking(self) -> str | None:
        choice = self.multi_choice
        return choice.ranking(self.result) if choice and self.case.is_candidate else None

    @cached_property
    def slowdown_estimate(self) -> Estimate | None:
        return self.choice.slowdowns.get(self.result) if self.choice else None

    slowdown = Metric().of("slowdown_estimate.value")
    slowdown_lo = Metric().of("slowdown_estimate.lo")
    slowdown_hi = Metric().of("slowdown_estimate.hi")
    gain = Metric().of("gain_estimate.value")
    gain_lo = Metric().of("gain_estimate.lo")
    gain_hi = Metric().of("gain_estimate.hi")

    # Columns that combine several keys.
    link_column: Column[Summary] = Column(
        "link", 8, lambda row: row.marked(row.case.link), left=True
    )
    time_interval = Column("95% CI", 11, _time_interval)
    marked_overlap = Column("overlap", 7, _overlap)
    overlap_interval = Column("95% CI", 11, _overlap_interval)
    ranking_column: Column[Summary] = Column("", 7, _ranking)

    @property
    def status_name(self) -> str:
        return "WRONG" if self.result.status == "wrong" else self.result.status

    def marked(self, text: str) -> str:
        return f"{text}*" if self.case.emulated else text

    def naming_columns(self, width: int = 9) -> Columns:
        """What a row shows even if it has no results."""
        return self.link_column, Column(self.case.axis_title, width, lambda row: row.case.variant)

    def tables(self) -> Sequence[Columns]:
        """The columns of each table, after the naming ones. Each must fit 80 characters.

        The first answers the user's question. The others are shown with --verbose.
        """
        raise NotImplementedError

    @property
    def section(self) -> Case:
        """Consecutive sweeps with the same one continue one table."""
        return self.case.sweep_key()

    def heading(self) -> list[str]:
        return [self.section.title]

    @property
    def subheading(self) -> str | None:
        """What tells its sweep from the others in the same table."""
        return None

    @property
    def is_listed(self) -> bool:
        return not self.result.predicted_only

    def row_notes(self) -> Iterator[str]:
        if self.late_rank is not None:
            late = f"rank {self.late_rank} arrived {format_seconds(self.late_s)} late"
            transfer_s = self.transfer_s
            yield f"{late}; the transfer took {format_seconds(transfer_s)}" if transfer_s else late

    @property
    def sweep_note(self) -> str | None:
        """What was measured once for the whole sweep."""
        return None

    def warnings(self) -> Iterator[str]:
        """What a reader must know before relying on a row that was timed."""
        yield from ()

    def footnotes(self) -> Iterator[str]:
        """The details of such a row, for --verbose."""
        yield from ()

    @classmethod
    def closing_lines(cls, run: Run) -> list[str]:
        """What can be printed only once all sweeps have finished."""
        return []

    @staticmethod
    def overview(runs: Sequence[Run]) -> list[str]:
        """What compares its results with those of other runs that are shown with them."""
        return []

    @classmethod
    def findings(cls, rows: Sequence[Self]) -> Iterator[Finding]:
        """What `diagnose` reports of one run, beyond what it checks in every run."""
        yield from ()

    @classmethod
    def conclusions(cls, sweeps: Sequence[Sequence[Self]]) -> list[Verdict]:
        timed = [rows for rows in sweeps if rows[0].choice]
        return cls.verdicts(timed) if timed else []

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
            return f"communication is negligible: {whole} takes {time}, the transfers alone {alone}"
        if self.exposed_s <= 0:
            return f"{whole} takes {time}, and communication adds nothing measurable"
        text = (
            f"communication is {percent(self.exposed_share)} of {whole} "
            f"({format_seconds(self.exposed_s)} of {time})"
        )
        if self.overlap is None:
            return text
        if self.overlap_uncertain and not (self.overlap_hi is not None and self.overlap_hi <= 0):
            return f"{text}; how much of the transfer time is hidden is unclear"
        hidden = f"{min(self.overlap, 1):.0%}" if self.overlap >= 0.005 else "none"
        return f"{text}; {hidden} of the transfer time is hidden behind compute"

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


@lru_cache(maxsize=4096)
def _settings(case: Case, world: World, is_imported: bool) -> Mapping[str, Any]:
    unknown = {"pin": None, "threads": None} if is_imported else {}
    return case.settings | vars(world) | unknown


@cache
def summary_type(kind: str) -> type[Summary]:
    found: type[Summary] = next(benchmarks()[kind].modules("summary")).SUMMARY
    return found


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


def summary_rows(runs: Iterable[Run]) -> list[dict[str, Any]]:
    return [row.as_dict() for run in runs for row in summarize_run(run)]


def summarize_run(run: Run) -> list[Summary]:
    return [row for sweep in summarize_sweeps(run) for row in sweep]


def rows_of_kind(run: Run, kind: type[Row]) -> list[Row]:
    return [row for row in summarize_run(run) if isinstance(row, kind)]


def summarize_sweeps(run: Run) -> list[list[Summary]]:
    if Summary not in run.derived:
        run.derived[Summary] = [summarize_sweep(run, sweep) for sweep in reported_sweeps(run)]
    return list(run.derived[Summary])


def typical_row(rows: Sequence[Row]) -> Row:
    """The row that a sweep's verdict describes: the baseline, or without one the best."""
    choice = rows[0].choice
    return next(row for row in rows if choice and row.result is (choice.baseline or choice.best))


def summarize_sweep(run: Run, sweep: Sequence[CaseResult]) -> list[Summary]:
    kind, choice = summary_type(sweep[0].case.kind), choose_best(sweep)
    return [kind(run, result, choice) for result in sweep]


def verdicts(run: Run) -> list[Verdict]:
    sweeps = summarize_sweeps(run)
    if any(result.case.is_grouped for result in run.results):
        sweeps = [summarize_sweep(run, sweep) for sweep in sweeps_of(pooled(run.results))]
    by_kind = group_by(sweeps, lambda rows: type(rows[0]).__name__).values()
    return [one for own in by_kind for one in own[0][0].conclusions(own)]
