"""Where a job's step goes on each rank."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from commbench.analysis.row import case_key, seconds
from commbench.core.caching import derived
from commbench.core.collectives import COLLECTIVES
from commbench.core.metric import Metric
from commbench.jobs.record import Gap, Job
from commbench.jobs.rows import JobRow
from commbench.jobs.step_times import (
    outlier_steps,
    overhead_s,
    own_step_s,
    step_numbers,
    step_times,
)
from commbench.jobs.straggler import Straggler, straggler_of
from commbench.render.table_row import Columns
from commbench.text.table import Column
from commbench.text.wording import counted

_GAPS: dict[Gap, str] = {
    "host-events": "The trace has no host events, so it shows neither steps nor which collective "
    "a kernel is. Add ProfilerActivity.CPU to the profiler's activities.",
    "gpu-events-end": "The trace has no GPU events after some point, and the steps from there on "
    "are left out. The profiler drops them once its buffer is full, at about 350,000 kernels.",
    "partial-step": "The figures are of a part of a step. The profiler drops GPU events once its "
    "buffer is full, at about 350,000 kernels.",
    "other-threads": "Another thread of the script makes calls, which the profiler does not see. "
    "Any wait for them counts as idle time.",
    "comm-kernels": "The job calls NCCL, but no NCCL kernel ran. NCCL launches none for a group of "
    "one rank, or when copy engines do the transfer.",
    "graph-sizes": "Calls inside a CUDA graph have no sizes, and so no bandwidth. A trace of a few "
    "steps without CUDA graphs would show them.",
    "steps": "The trace marks no steps, so all of it counts as one. Give the profiler a schedule, "
    "and call its step().",
    "shapes": "The trace has no message sizes. Record them with record_shapes=True.",
    "subgroups": "The job has several process groups, and the trace does not say which one a call "
    "used, so waiting cannot be told from the transfer. commbench profile records the group of "
    "each call outside CUDA graphs.",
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
    return seconds(title, 13)(lambda row: getattr(row, key) and row.steps * getattr(row, key))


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

    def _computed(self) -> float:
        return self.mean_of("compute_s") or 0.0

    @cached_property
    def _rest_s(self) -> float:
        """The idle time, with any overhead of the profiler's."""
        busy_s = (self.mean_of(name) or 0.0 for name in ("compute_s", "exposed_s", "bubble_s"))
        return max(float(self.time_s - sum(busy_s)), 0.0)

    @cached_property
    def _overhead_parts_s(self) -> tuple[float, float]:
        """Between operators and inside them. Kernels on a GPU take no longer under a profiler."""
        total_s = overhead_s(self.run)
        between_s = min(total_s, max(self._rest_s - self.loader_s, 0.0))
        inside_s = min(total_s - between_s, self._computed() / 2) if self.run.world.on_cpu else 0.0
        return between_s, inside_s

    def _if_recognized(self, name: str) -> float | None:
        return None if lacks_communication(self.run) else self.mean_of(name)

    variant = Metric()(lambda row: f"rank {row.rank}")
    size_bytes = Metric()(lambda row: 0)

    #: The rank.
    rank = case_key().of("info.rank")
    traced_rank = case_key().of("rank")
    #: The number of traced steps.
    steps = Metric().of("run.steps")
    samples = Metric().of("run.steps")
    #: The numbers of the steps that took much longer, and of those that a scaler skipped.
    outlier_steps = Metric()(lambda row: [step_numbers(row.run)[n] for n in outlier_steps(row.run)])
    skipped_steps = Metric()(lambda row: skipped_steps(row.run))
    #: What the traces lack.
    trace_gaps = Metric().of("run.trace_gaps")
    #: A step's time before `profile` started the profiler.
    unprofiled_s = Metric()(lambda row: own_step_s(row.run))
    #: DDP's buckets.
    bucket_bytes = Metric().of("run.ddp.bucket_bytes")
    buckets = Metric("buckets")(lambda row: len(row.bucket_bytes or ()) or None)
    #: [Means per step](your-job.md#reading-the-answer). `comm_s` and `exposed_s` are null if no
    #: communication was recognized in a GPU job of several ranks.
    time_s = _per_step("step", "time_s")
    compute_s = seconds("compute")(lambda row: row._computed() - row._overhead_parts_s[1])
    comm_s = seconds("comm")(lambda row: row._if_recognized("comm_s"))
    exposed_s = seconds("exposed")(lambda row: row._if_recognized("exposed_s"))
    wait_s = _per_step("waiting", "wait_s")
    bubble_s = _per_step("bubble", "bubble_s")
    idle_s = seconds("idle")(lambda row: row._rest_s - row._overhead_parts_s[0])
    overhead_s = seconds("profiler")(lambda row: sum(row._overhead_parts_s) or None)
    exposed_share = Metric("of step", 7, "{:z.0%}".format)(
        lambda row: row.exposed_s and row.exposed_s / row.time_s
    )
    #: Parts of `idle_s`: the data loader, memory copies, kernels that were launched but did not
    #: run, and Gloo's calls in a GPU job.
    loader_s = _per_step("loader", "loader_s")
    copy_s = _per_step("copies", "copy_s")
    queued_s = _per_step("queued", "queued_s")
    host_comm_s = _per_step("Gloo", "host_comm_s")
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
        parts = [cls.time_s, cls.compute_s, cls.comm_s, cls.wait_s, cls.exposed_s]
        parts += [cls.bubble_s] if "bubble_s" in self.times else []
        parts += [cls.idle_s, cls.overhead_s] if overhead_s(self.run) else [cls.idle_s]
        overlap = [cls.timeline_overlap]
        main, more = (overlap, []) if len(parts) == 6 else ([], overlap)
        of_idle = cls.loader_s, cls.copy_s, cls.queued_s, cls.host_comm_s
        return (*parts, *main, mark), (cls.exposed_share, *of_idle, *more)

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
        yield from (text for gap, text in _GAPS.items() if gap in self.trace_gaps)
        if self.emulated and _sends_to_several(self.run):
            yield (
                "In a job, --link limits each connection. This job's ranks send to several ranks "
                "at once, so they can exceed the rate, and real hosts would be slower."
            )
        if self.run.world.on_cpu and self.run.ddp and self.timeline_overlap:
            yield (
                "On CPUs, transfers take cores from compute, so timeline overlap is not time "
                "saved. commbench tune -- COMMAND measures what a bucket size saves."
            )

    def footnotes(self) -> Iterator[str]:
        yield (
            "step = compute + exposed + idle, plus any bubble and profiler overhead. exposed = "
            "comm that no compute covers; waiting = the part of comm spent waiting for a rank; "
            "timeline overlap = 1 - exposed / comm. loader, copies, queued and Gloo are parts of "
            "idle; queued = a kernel was launched, but the GPU did not run it."
        )


@derived
def _sends_to_several(job: Job) -> bool:
    """A ring has one next rank. Other collectives, and rings of other ranks, add to that."""
    if job.world.world_size < 3 or not job.records:
        return False
    calls = [one for one in next(iter(job.records.values())).calls if one.group.size != 1]
    known = (
        COLLECTIVES.get(one.operation) for one in calls if one.elements and one.group.size != 2
    )
    are_rings = all(one and one.is_ring_on_gloo for one in known)
    return len({one.group.members for one in calls}) > 1 or not are_rings


def lacks_communication(job: Job) -> bool:
    """Several GPUs may communicate through kernels that nothing has revealed."""
    is_distributed = job.world.world_size > 1 and not job.world.on_cpu
    return is_distributed and not job.totals and not step_times(job)["comm_s"].any()


def skipped_steps(job: Job) -> list[int]:
    steps = next(iter(job.records.values())).steps if job.records else ()
    return [step.number for step in steps if step.skipped_update]


@derived
def rank_rows(job: Job) -> Sequence[RankRow]:
    return [RankRow(job, index) for index in range(len(job.ranks))]
