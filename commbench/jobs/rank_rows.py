"""Where a job's step goes on each rank."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import get_args

from commbench.analysis.row import case_key, seconds
from commbench.core.caching import derived
from commbench.core.metric import Metric
from commbench.jobs.record import Gap, Job
from commbench.jobs.rows import JobRow
from commbench.jobs.step_times import step_times
from commbench.jobs.straggler import Straggler, straggler_of
from commbench.render.table_row import Columns
from commbench.text.numbers import format_seconds
from commbench.text.table import Column
from commbench.text.wording import counted

NOTABLE_OVERHEAD = 1.15
_GAPS: dict[Gap, str] = {
    "host-events": "The trace has no host events, so it shows neither steps nor which collective "
    "a kernel is. Add ProfilerActivity.CPU to the profiler's activities.",
    "comm-kernels": "The job calls NCCL, but no NCCL kernel ran. Transfers by copy engines or "
    "other libraries are not counted as communication.",
    "steps": "The trace marks no steps, so all of it counts as one. Give the profiler a schedule, "
    "and call its step().",
    "shapes": "The trace has no message sizes. Record them with record_shapes=True.",
    "subgroups": "The job has several process groups, and the trace does not say which one a call "
    "used, so waiting cannot be told from the transfer.",
    "rank-numbers": "The traces do not state their ranks, which are numbered by file name.",
    "uneven-steps": "Some ranks traced more steps than others. Only the common ones count.",
    "gradient-shapes": "Predicting other bucket sizes needs the gradients' shapes. Record them "
    "with record_shapes=True.",
    "bucket-order": "Other bucket sizes cannot be predicted, because the gradients in the order of "
    "the trace do not add up to DDP's buckets, as with find_unused_parameters, PowerSGD, or "
    "parameters outside DDP.",
    "groups": "This trace format does not name process groups, so every collective is taken to "
    "span all ranks. Newer releases of PyTorch name them.",
    "step-marks": "The trace marks no steps, so they end where the optimizer does, and the first "
    "includes any setup. A profiler with a schedule marks them.",
}


def _per_step(title: str, name: str) -> Metric:
    return seconds(title)(lambda row: row.mean_of(name))


def _total(title: str, key: str) -> Metric:
    return seconds(title, 13)(lambda row: row.steps * getattr(row, key))


class RankRow(JobRow):
    scope = "rank"

    def __init__(self, job: Job, index: int) -> None:
        self.run, self.info = job, job.ranks[index]
        # Seconds in each step, by the name of a figure.
        self.times = {name: by_rank[index] for name, by_rank in step_times(job).items()}
        # None for a result of format 8.
        self.record = job.records.get(self.info.rank)

    def mean_of(self, name: str) -> float | None:
        return float(self.times[name].mean()) if name in self.times else None

    #: The rank.
    rank = case_key().of("info.rank")
    traced_rank = case_key().of("rank")
    variant = Metric()(lambda row: f"rank {row.rank}")
    size_bytes = Metric()(lambda row: 0)
    #: The number of traced steps.
    steps = Metric().of("run.steps")
    samples = Metric().of("run.steps")
    #: What the traces lack.
    trace_gaps = Metric().of("run.trace_gaps")
    #: A step's time before `profile` started the profiler.
    unprofiled_s = Metric().of("run.unprofiled_s")
    #: DDP's buckets.
    bucket_bytes = Metric().of("run.ddp.bucket_bytes")
    buckets = Metric("buckets")(lambda row: len(row.bucket_bytes or ()) or None)
    #: [Means per step](your-job.md#reading-the-answer).
    time_s = _per_step("step", "time_s")
    compute_s = _per_step("compute", "compute_s")
    comm_s = _per_step("comm", "comm_s")
    exposed_s = _per_step("exposed", "exposed_s")
    wait_s = _per_step("waiting", "wait_s")
    loader_s = _per_step("loader", "loader_s")
    idle_s = seconds("idle")(lambda row: max(row.time_s - row.compute_s - row.exposed_s, 0.0))
    exposed_share = Metric("of step", 7, "{:z.0%}".format)(lambda row: row.exposed_s / row.time_s)
    #: Sums over all steps.
    total_compute_s = _total("total compute", "compute_s")
    total_comm_s = _total("total comm", "comm_s")
    total_exposed_s = _total("total exposed", "exposed_s")

    #: 1 - `exposed_s` / `comm_s`.
    @Metric("timeline overlap", 0, "{:.0%}".format)
    def timeline_overlap(self) -> float | None:
        return float(1 - self.exposed_s / self.comm_s) if self.comm_s else None

    @cached_property
    def _as_straggler(self) -> Straggler | None:
        found = straggler_of(self.run)
        return found if found and self.rank in found.ranks else None

    #: On a straggler's row: its rank, its delay per step, and the cause.
    late_rank = Metric()(lambda row: row._as_straggler and row.rank)
    late_s = Metric().of("_as_straggler.late_s")
    late_cause = Metric().of("_as_straggler.cause")

    def naming_columns(self) -> Columns:
        return [Column("rank", 4, lambda row: row.rank)]

    def tables(self) -> Sequence[Columns]:
        cls = type(self)
        mark: Column[RankRow] = Column("", 0, lambda row: "late" if row.late_s else "")
        parts = cls.compute_s, cls.comm_s, cls.wait_s, cls.exposed_s, cls.idle_s
        totals = cls.total_compute_s, cls.total_comm_s, cls.total_exposed_s
        return (
            (cls.time_s, *parts, cls.timeline_overlap, mark),
            (cls.exposed_share, cls.loader_s, *totals),
        )

    def heading(self) -> list[str]:
        return [f"Time per step{self.on_link}, the mean of {counted(self.steps, 'step')}"]

    def warnings(self) -> Iterator[str]:
        traced, world_size = len(self.run.ranks), self.run.world.world_size
        if traced == 1 and self.comm_s and world_size > 1:
            yield (
                "With one rank's trace, the transfer cannot be told apart from the wait for other "
                "ranks. Import the traces of all ranks."
            )
        elif traced < world_size:
            yield (
                f"With {traced} of {world_size} ranks, a transfer still includes any "
                "wait for the others, and so its bus bandwidth is a lower bound."
            )
        yield from (_GAPS[gap] for gap in get_args(Gap) if gap in self.trace_gaps)
        if self.unprofiled_s and self.time_s > NOTABLE_OVERHEAD * self.unprofiled_s:
            yield (
                f"Before the profiler started, a step took {format_seconds(self.unprofiled_s)}. "
                "Its overhead counts as compute and idle time."
            )
        if self.run.world.on_cpu and self.timeline_overlap:
            yield (
                "On CPUs, transfers take cores from compute, so timeline overlap is not time "
                "saved. commbench tune -- COMMAND measures what a bucket size saves."
            )

    def footnotes(self) -> Iterator[str]:
        yield (
            "step = compute + exposed + idle. exposed = comm that no compute covers; waiting = the "
            "part of comm spent waiting for another rank; loader = the part of idle spent in the "
            "DataLoader; timeline overlap = 1 - exposed / comm."
        )


@derived
def rank_rows(job: Job) -> Sequence[RankRow]:
    return [RankRow(job, index) for index in range(len(job.ranks))]
