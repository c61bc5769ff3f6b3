"""One row of results per case, derived from the raw samples."""

from collections.abc import Mapping, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any, TypeVar

import numpy as np

from commbench.analysis.arrival import Arrival, arrival
from commbench.analysis.choice import Choice, choose_best, reported_sweeps
from commbench.analysis.launches import case_time
from commbench.analysis.overlap import WIDE_OVERLAP_INTERVAL, exposed_time, overlap_of, slowest
from commbench.analysis.ratios import are_paired
from commbench.analysis.row import Row, case_key, seconds
from commbench.analysis.statistics import Estimate
from commbench.core.caching import cached_by_class, derived
from commbench.core.case import Case, Facts, case_types
from commbench.core.discovery import modules_of
from commbench.core.metric import Metric, metrics_of, recorded
from commbench.core.results import ENQUEUE, CaseResult, Run
from commbench.core.world import World
from commbench.text.table import ABSENT

# Communication that takes less of the time than this is not worth hiding.
NEGLIGIBLE_SHARE = 0.02
LEAST_P99_SAMPLES = 100


Own = TypeVar("Own", bound="Summary")


class Summary(Row):
    """The figures that every benchmark has. Each benchmark's subclass adds its own."""

    run: Run

    def __init__(self, run: Run, result: CaseResult, choice: Choice | None) -> None:
        self.run, self.result, self.choice = run, result, choice
        self.case: Case = result.case
        self.facts: Facts = result.facts
        self.world, self.has_times = run.world, result.has_times

    @property
    def settings(self) -> Mapping[str, Any]:
        return _settings(self.case, self.run.world, self.run.is_imported)

    def value(self, key: str) -> Any:
        """For a key of any benchmark. It is None unless this one has it."""
        if key in metrics_of(type(self)):
            return getattr(self, key)
        return self.settings[key] if key in self.settings else dict.fromkeys(case_metrics())[key]

    source = Metric(timed=False)(lambda row: row.run.source_of(row.result))
    #: `complete`, `failed`, `interrupted`, or `unfinished` for a journal.
    run_outcome = recorded("run.outcome")
    #: The run's duration.
    elapsed_s = recorded("run.elapsed_s")
    #: The case's name within its sweep, such as `cap 4 MiB`.
    variant = recorded("case.variant_name")
    #: The suite's name, and the variables that it set.
    suite = recorded("run.suite")
    env = case_key()(lambda row: row.run.env or None)
    #: `median-of-slowest-rank`, a log's `mean-over-ranks`, or a job's `mean-of-trace`.
    statistic = Metric(timed=False, names_case=True).of("run.statistic")
    #: Whether `link` is an emulated rate.
    emulated = case_key().of("case.emulated")
    #: `ok`, `wrong`, `skipped` or `failed`, and why.
    status = recorded("result.status")
    reason = recorded("result.reason")
    #: The CPU time lost to a virtual machine's host, and to other processes.
    steal_share = recorded("facts.steal_share")
    busy_share = Metric(timed=False)(lambda row: max(row.facts.busy_shares or (), default=None))
    #: How many times the run returned to this sweep.
    passes = Metric(timed=False)(lambda row: len(row.facts.pass_rounds or ()) or None)

    #: The rate of `--expect`.
    @Metric(timed=False)
    def expect_bit_s(self) -> int | None:
        return self.expected_rate(self.case.benchmark, self.case.ranks_in(self.world.world_size))

    #: Whether the result was checked.
    @Metric(timed=False)
    def checked(self) -> bool | None:
        if self.run.is_imported or self.case.is_in_job:
            return self.facts.checked
        return bool(self.result.samples) and not self.result.partial

    #: With `--groups`, the ranks of this row's process group.
    @Metric(timed=False)
    def group_ranks(self) -> tuple[int, ...] | None:
        index = self.case.group_index
        return None if index is None else tuple(self.run.groups_of(self.case)[index])

    #: Their hosts.
    @Metric(timed=False)
    def group_hosts(self) -> tuple[str, ...] | None:
        ranks = self.group_ranks or ()
        return tuple(dict.fromkeys(self.run.ranks[rank].host for rank in ranks)) or None

    #: The number of launches.
    @Metric(timed=False)
    def launches(self) -> int:
        return len(self.result.launch_rounds) or int(self.result.has_times)

    #: The number of rounds in all launches.
    @Metric("n", 4, lambda count: str(count or ABSENT), timed=False)
    def samples(self) -> int:
        result = self.result
        return result.samples["time_s"].shape[1] if result.has_times and result.samples else 0

    @cached_property
    def time(self) -> Estimate:
        return case_time(self.result)

    #: The median time and its 95% interval.
    time_s = seconds("time").of("time.value")
    time_lo_s = Metric().of("time.lo")
    time_hi_s = Metric().of("time.hi")

    #: The 99th percentile of the times, if there are at least 100.
    @seconds("p99")
    def time_p99_s(self) -> float | None:
        if self.samples < LEAST_P99_SAMPLES:
            return None
        return float(np.quantile(slowest(self.result.samples, "time_s"), 0.99))

    #: The simulated step time.
    predicted_s = seconds("predicted", timed=False).of("facts.predicted_s")

    def median_of(self, name: str) -> float | None:
        samples = self.result.samples
        return float(np.median(slowest(samples, name))) if name in samples else None

    @property
    def message(self) -> tuple[int, float] | None:
        """The size and the time of its transfers alone, if they can be compared with a rate."""
        return None

    #: Bus bandwidth as a fraction of `expect_bit_s`. With compute, it is that of `comm_s`.
    @Metric("expected", 8, "{:.1%}".format)
    def expect_share(self) -> float | None:
        if not (self.expect_bit_s and self.message and self.world.world_size > 1):
            return None
        size_bytes, time_s = self.message
        bus_bits = 8 * size_bytes * self.case.bus_factor(self.world.world_size)
        return float(bus_bits / time_s / self.expect_bit_s)

    @cached_property
    def arrival(self) -> Arrival | None:
        return arrival(self.result)

    #: How far apart the ranks arrive, and the time without that wait.
    skew_s = Metric().of("arrival.skew_s")
    # With compute in the time, the rest of it is not transfer time.
    transfer_s = Metric()(
        lambda row: None if row.case.measures_overlap else row.arrival and row.arrival.transfer_s
    )
    #: The delay of a rank that is consistently late.
    late_s = Metric().of("arrival.late_s")

    #: That rank.
    @Metric()
    def late_rank(self) -> int | None:
        index = self.arrival.late_row if self.arrival else None
        return index if index is None or not self.group_ranks else int(self.group_ranks[index])

    #: With NCCL, the host's time to enqueue the operation.
    enqueue_s = seconds("enqueue")(lambda row: row.median_of(ENQUEUE))
    #: On a GPU, whether TF32 was on.
    tf32 = recorded("facts.tf32")
    #: The work that `--overlap` ran.
    compute_flop = recorded("facts.compute_flop")
    #: The time of compute alone, and of the transfers alone.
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

    # It can be negative, so its column is wider.
    #: The time that communication added, its interval, and its fraction of `time_s`.
    exposed_s = seconds("exposed", width=8).of("exposed.value")
    exposed_lo_s = Metric().of("exposed.lo")
    exposed_hi_s = Metric().of("exposed.hi")
    exposed_share = Metric("of step", 7, "{:z.0%}".format)(
        lambda row: row.exposed and row.exposed_s / row.time_s
    )

    #: Whether the transfers are too short to matter.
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

    #: The overlap, its interval, and whether that is too wide to rely on.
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

    #: Whether it has the lowest time of its sweep, proven or not; whether it ties with that.
    best = Metric()(lambda row: row.multi_choice and row.result is row.multi_choice.best)
    ties_best = Metric()(lambda row: row.multi_choice and row.result in row.multi_choice.ties)

    #: `best`, `fastest`, `tie`, `slower` or `unclear`.
    @Metric()
    def ranking(self) -> str | None:
        choice = self.multi_choice
        return choice.ranking(self.result) if choice and self.case.is_candidate else None

    @cached_property
    def slowdown_estimate(self) -> Estimate | None:
        return self.choice.slowdowns.get(self.result) if self.choice else None

    #: How much longer it takes than the `best` row, as a fraction.
    slowdown = Metric().of("slowdown_estimate.value")
    slowdown_lo = Metric().of("slowdown_estimate.lo")
    slowdown_hi = Metric().of("slowdown_estimate.hi")
    #: On the best row, the fraction of time saved compared with the default or the whole message.
    #: The gain is proven only if `gain_lo` is above 0.
    gain = Metric().of("gain_estimate.value")
    gain_lo = Metric().of("gain_estimate.lo")
    gain_hi = Metric().of("gain_estimate.hi")


@lru_cache(maxsize=4096)
def _settings(case: Case, world: World, is_imported: bool) -> Mapping[str, Any]:
    unknown = {"pin": None, "threads": None} if is_imported else {}
    return case.settings | vars(world) | unknown


@cached_by_class
def summary_type(case: type[Case]) -> type[Summary]:
    found: type[Summary] = next(modules_of(case, "summary")).SUMMARY
    return found


@cache
def case_metrics() -> dict[str, Metric]:
    """Those of all benchmarks."""
    summaries = map(summary_type, case_types().values())
    return {key: one for summary in summaries for key, one in metrics_of(summary).items()}


def summarize_run(run: Run) -> list[Summary]:
    return [row for sweep in summarize_sweeps(run) for row in sweep]


def rows_of_kind(run: Run, kind: type[Own]) -> list[Own]:
    return [row for row in summarize_run(run) if isinstance(row, kind)]


@derived
def summarize_sweeps(run: Run) -> Sequence[Sequence[Summary]]:
    return [summarize_sweep(run, sweep) for sweep in reported_sweeps(run)]


def typical_row(rows: Sequence[Own]) -> Own:
    """The row that a sweep's verdict describes: the baseline, or without one the best."""
    choice = rows[0].choice
    return next(row for row in rows if choice and row.result is (choice.baseline or choice.best))


def summarize_sweep(run: Run, sweep: Sequence[CaseResult]) -> list[Summary]:
    kind, choice = summary_type(type(sweep[0].case)), choose_best(sweep)
    return [kind(run, result, choice) for result in sweep]
