"""What `compare` matches: a case of a run, or a row of a job. Both have the same members."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from commbench.analysis.choice import reported_sweeps
from commbench.analysis.launches import case_time, launch_times, launch_variance, log_variance
from commbench.analysis.statistics import Estimate, Variance
from commbench.analysis.summary import Summary, summarize_sweep
from commbench.core.grouping import group_by
from commbench.core.results import CaseResult, Floats, Result, Run, redacted_result
from commbench.core.variables import recordable
from commbench.jobs.call_totals import call_totals
from commbench.jobs.collective_rows import CollectiveRow
from commbench.jobs.rank_rows import RankRow, rank_rows
from commbench.jobs.record import Job
from commbench.jobs.role_rows import RoleRow, role_rows
from commbench.text.wording import joined, rank_list

# A few launches are not enough to estimate the variation between launches. This relative standard
# deviation is assumed for the part of the time that an emulated link does not determine.
ASSUMED_SPREAD, LEAST_ASSUMED_SPREAD = 0.15, 0.01
# Assumed between runs of a job, beyond the scatter of its steps.
JOB_SPREAD_ON_CPU, JOB_SPREAD_ON_GPU = 0.04, 0.01
# The hosts of a run.
Place = tuple[str, ...]
# What is advised to settle a comparison that is unclear.
LEAST_LAUNCHES, SETTLING_STEPS = 5, 30


class Names(NamedTuple):
    title: str
    # Its column's title and its cell in that table, and its name in a list.
    axis: str
    cell: str
    short: str


@dataclass(frozen=True, eq=False, kw_only=True)
class _Matched:
    # Set if entries must also match in their hosts. BASE's may be those that it stands in for.
    place: Place = ()
    # Set if the sides have several jobs, which then match by their names.
    job: str | None = None


@dataclass(frozen=True, eq=False)
class CaseEntry(_Matched):
    run: Run
    result: CaseResult

    # Whether its time decides a comparison. If not, it only helps to explain a change.
    decides = True

    @property
    def identity(self) -> Hashable:
        return self.run.run_id, self.result.case

    @property
    def row(self) -> Summary:
        return summarize_sweep(self.run, [self.result])[0]

    def settings(self) -> dict[str, Hashable]:
        # Earlier releases stored a model's whole path.
        run, case = self.run, redacted_result(self.result).case
        of_run = {"hosts": len(run.hosts) or None, "statistic": run.statistic, **vars(run.world)}
        of_case = {"chunks": case.chunk, "group_size": None if case.is_grouped else case.group_size}
        return case.settings | of_run | of_case | {"env": tuple(recordable(run.env).items())}

    @property
    def job_name(self) -> str | None:
        return self.run.command if self.result.case.is_in_job else None

    @property
    def status(self) -> str:
        return self.result.status

    @property
    def size_bytes(self) -> int:
        return self.result.case.size_bytes

    @property
    def names(self) -> Names:
        case = self.result.case
        return Names(case.title, case.axis_title, case.variant, case.short_name)

    @cached_property
    def time_s(self) -> float | None:
        return case_time(self.result).value if self.result.has_times else None

    @property
    def median_s(self) -> float | None:
        return self.time_s

    def launch_times(self) -> list[Estimate]:
        return launch_times(self.result)

    def assumed_variance(self) -> Variance:
        """Of the log of its time."""
        times, wire_s = (
            self.launch_times(),
            self.result.case.least_transfer_s(self.run.world.world_size),
        )
        # A transfer that is faster than the link's rate was not limited by it.
        unpaced_share = min(abs(1 - wire_s / case_time(self.result).value), 1.0)
        spread = max(ASSUMED_SPREAD * unpaced_share, LEAST_ASSUMED_SPREAD)
        seen = launch_variance(times).variance if len(times) > 1 else log_variance(times[0])
        return Variance(spread**2 / len(times) + seen, math.inf)

    @property
    def takes_launches(self) -> bool:
        return not (self.run.is_imported or self.result.case.picks_cases)

    @property
    def was_cut_short(self) -> bool:
        run, case = self.run, self.result.case
        if run.is_imported:
            # A failure in a log has no size, so it is attributed to the last case before it.
            return any(a.case == case and b.status == "failed" for a, b in pairwise(run.results))
        # Ranks can also fail between two launches, when no case is running.
        return run.outcome == "failed" and case.of_all_groups() not in run.finished_cases

    def settling_command(self, launches: int) -> str:
        """What to run on both sides of a comparison that is unclear."""
        run, case = self.run, self.result.case
        if case.is_in_job:
            return f"commbench profile --steps {SETTLING_STEPS} -- COMMAND"
        launches = launches or max(LEAST_LAUNCHES, 2 * run.sampling.launches)
        if not run.is_imported:
            return f"{case.repeating_command(run.command)} --launches {launches}"
        # Another tool's repeats are not pooled, so commbench must measure the log's test.
        sizes = [one.case.size_bytes for one in run.results if one.case.benchmark == case.benchmark]
        sizes = sorted(filter(None, sizes))
        sweep = (
            f" --sizes {sizes[0]}..{sizes[-1]} --chunks none --mode back-to-back" if sizes else ""
        )
        return (
            f"srun --ntasks {run.world.world_size} commbench {case.benchmark}{sweep} "
            f"--backend {'mpi' if run.world.on_cpu else 'nccl'} --launches {launches}"
        )


JobRows = RankRow | CollectiveRow | RoleRow


@dataclass(frozen=True, eq=False)
class JobEntry(_Matched):
    run: Job
    # The same row in each launch of the job. The last is that of `run`.
    rows: Sequence[JobRows]

    status, was_cut_short = "ok", False

    @property
    def row(self) -> JobRows:
        return self.rows[-1]

    @property
    def takes_launches(self) -> bool:
        return not self.run.is_imported

    @property
    def decides(self) -> bool:
        """A call's time changes with every wait for another rank, whether or not the step does."""
        return isinstance(self.row, RankRow)

    @property
    def identity(self) -> Hashable:
        return self.run.run_id, _subject_of(self.row)

    def settings(self) -> dict[str, Hashable]:
        return self.row.values() | {"env": (), "chunks": "none", "size_bytes": self.size_bytes}

    @property
    def job_name(self) -> str:
        return self.run.log or self.run.command

    @property
    def size_bytes(self) -> int:
        return self.row.size_bytes or 0

    @property
    def names(self) -> Names:
        row, step = self.row, " ".join(filter(None, ["The job's", self.run.step_kind, "step"]))
        if isinstance(row, RankRow):
            return Names(f"{step}{row.on_link}", "rank", str(row.rank), row.variant)
        if isinstance(row, RoleRow):
            return Names(f"{step}{row.on_link}", "role", row.variant, row.variant)
        title = joined(f"The job's calls{row.on_link}", row.members and rank_list(row.members))
        return Names(title, "collective", row.collective, row.variant)

    def figure(self, key: str) -> float | None:
        """The median over the launches."""
        values = [getattr(row, key) for row in self.rows]
        return None if None in values else float(np.median(values))

    @property
    def time_s(self) -> float | None:
        return self.figure("time_s")

    @property
    def median_s(self) -> float:
        """A job's time is the mean of its steps, which one stalled step can distort."""
        return float(np.median(np.concatenate(list(map(_steps_s, self.rows)))))

    @property
    def spread(self) -> float:
        return JOB_SPREAD_ON_CPU if self.run.world.on_cpu else JOB_SPREAD_ON_GPU

    def launch_times(self) -> list[Estimate]:
        return [Estimate(row.time_s) for row in self.rows]

    def assumed_variance(self) -> Variance:
        if (launches := len(self.rows)) > 1:
            seen = launch_variance(self.launch_times()).variance
            return Variance(self.spread**2 / launches + seen, math.inf)
        if (count := len(steps_s := _steps_s(self.row))) == 1:
            return Variance(ASSUMED_SPREAD**2, math.inf)
        scatter = Variance(float(steps_s.var(ddof=1) / steps_s.mean() ** 2 / count), count - 1)
        return scatter + Variance(self.spread**2, math.inf)

    def settling_command(self, launches: int) -> str:
        if self.run.is_imported:
            return f"commbench profile --steps {max(SETTLING_STEPS, 4 * self.run.steps)} -- COMMAND"
        launches = launches or max(LEAST_LAUNCHES, 2 * len(self.rows))
        return f"commbench profile --launches {launches} -- COMMAND"


def _steps_s(row: JobRows) -> Floats:
    return row.times["time_s"] if isinstance(row, RankRow) else np.array([row.time_s])


def _subject_of(row: JobRows) -> Hashable:
    return row.kind if isinstance(row, CollectiveRow) else row.variant


Entry = CaseEntry | JobEntry


def entries_of(launches: Sequence[Result]) -> list[Entry]:
    """Takes a run, or the jobs of one `profile --launches`."""
    if isinstance(last := launches[-1], Job):
        rows = (row for job in launches if isinstance(job, Job) for row in _job_rows(job))
        by_subject = group_by(rows, _subject_of).values()
        return [JobEntry(last, own) for own in by_subject if own[-1].run is last]
    if not isinstance(last, Run):
        return []
    cases = (one for sweep in reported_sweeps(last) for one in sweep)
    return [CaseEntry(last, one) for one in cases if not one.predicted_only]


def _job_rows(job: Job) -> list[JobRows]:
    calls = (CollectiveRow(job, total, 0) for total in call_totals(job))
    return [*rank_rows(job), *(row for row in role_rows(job) if row.time_s), *calls]
