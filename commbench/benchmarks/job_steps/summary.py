"""Where a job's step goes on each rank, and what limits it."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Self, get_args

import numpy as np

from commbench.analysis.findings import Finding, run_name
from commbench.analysis.summary import NEGLIGIBLE_SHARE, Columns, Summary, case_key, seconds
from commbench.analysis.verdict import Verdict
from commbench.benchmarks.job_steps.spec import Gap, JobStepsCase, JobStepsFacts
from commbench.benchmarks.job_steps.straggler import Cause, Straggler, find_straggler
from commbench.core.metric import Metric, recorded
from commbench.core.results import Run
from commbench.text.numbers import format_seconds, percent
from commbench.text.table import Column
from commbench.text.wording import capitalized, counted, few, rank_list

# Shares of a step that are worth a sentence.
NOTABLE_SHARE, HOST_BOUND_SHARE = 0.1, 0.3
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
_REMEDIES: dict[Cause, str] = {
    "host": "Look for other work on its CPU cores, for CPU affinity and NUMA placement that differ "
    "from the other ranks', and for logging that only it does.",
    "data-loader": "Give its DataLoader more workers or faster storage, and balance the samples.",
    "compute": "Check that all ranks get equal work, and its device's clocks and temperature.",
}


def straggler_of(run: Run) -> Straggler | None:
    if Straggler not in run.derived:
        steps = (one for one in run.results if isinstance(one.case, JobStepsCase))
        samples = next((one.samples for one in steps), {})
        ranks = [info.rank for info in run.ranks]
        run.derived[Straggler] = find_straggler(ranks, samples, run.world.on_cpu)
    found: Straggler | None = run.derived[Straggler]
    return found


def _per_step(title: str, name: str) -> Metric:
    return seconds(title)(lambda row: row.mean_of(name))


def _total(title: str, key: str) -> Metric:
    return seconds(title, 13)(lambda row: row.steps * getattr(row, key))


class JobStepsSummary(Summary):
    case: JobStepsCase
    facts: JobStepsFacts
    is_benchmark = False

    def mean_of(self, name: str) -> float | None:
        samples = self.result.samples
        return float(samples[name].mean()) if name in samples else None

    rank = case_key().of("case.traced_rank")
    steps = Metric().of("samples")
    trace_gaps = recorded("facts.trace_gaps")
    bucket_bytes = recorded("facts.bucket_bytes")
    buckets = Metric("buckets", timed=False)(lambda row: len(row.bucket_bytes or ()) or None)
    unprofiled_s = recorded("facts.unprofiled_s")
    compute_s = _per_step("compute", "compute_s")
    comm_s = _per_step("comm", "comm_s")
    exposed_s = _per_step("exposed", "exposed_s")
    wait_s = _per_step("waiting", "wait_s")
    loader_s = _per_step("loader", "loader_s")
    idle_s = seconds("idle")(lambda row: max(row.time_s - row.compute_s - row.exposed_s, 0.0))
    exposed_share = Metric("of step", 7, "{:z.0%}".format)(lambda row: row.exposed_s / row.time_s)
    total_compute_s = _total("total compute", "compute_s")
    total_comm_s = _total("total comm", "comm_s")
    total_exposed_s = _total("total exposed", "exposed_s")

    @Metric("timeline overlap", 0, "{:.0%}".format)
    def timeline_overlap(self) -> float | None:
        return float(1 - self.exposed_s / self.comm_s) if self.comm_s else None

    @cached_property
    def _as_straggler(self) -> Straggler | None:
        found = straggler_of(self.run)
        return found if found and self.rank in found.ranks else None

    late_rank = Metric()(lambda row: row._as_straggler and row.rank)
    late_s = Metric().of("_as_straggler.late_s")
    late_cause = Metric().of("_as_straggler.cause")

    def naming_columns(self, width: int = 4) -> Columns:
        return [Column("rank", width, lambda row: row.rank)]

    def tables(self) -> Sequence[Columns]:
        cls = type(self)
        mark: Column[Summary] = Column("", 0, lambda row: "late" if row.late_s else "")
        parts = cls.compute_s, cls.comm_s, cls.wait_s, cls.exposed_s, cls.idle_s
        totals = cls.total_compute_s, cls.total_comm_s, cls.total_exposed_s
        return (
            (cls.time_s.titled("step"), *parts, cls.timeline_overlap, mark),
            (cls.exposed_share, cls.loader_s, *totals),
        )

    def heading(self) -> list[str]:
        return [f"Time per step{self.case.on_link}, the mean of {counted(self.steps, 'step')}"]

    def row_notes(self) -> Iterator[str]:
        yield from ()

    def warnings(self) -> Iterator[str]:
        traced = len(self.run.ranks)
        if traced == 1 and self.comm_s and self.world.world_size > 1:
            yield (
                "With one rank's trace, the transfer cannot be told apart from the wait for other "
                "ranks. Import the traces of all ranks."
            )
        elif traced < self.world.world_size:
            yield (
                f"With {traced} of {self.world.world_size} ranks, a transfer still includes any "
                "wait for the others, and so its bus bandwidth is a lower bound."
            )
        gaps = self.trace_gaps or ()
        yield from (_GAPS[gap] for gap in get_args(Gap) if gap in gaps)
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

    @classmethod
    def conclusions(cls, sweeps: Sequence[Sequence[Self]]) -> list[Verdict]:
        (rows,) = sweeps
        findings = [f"{one.message} {one.remedy}" for one in cls.findings(rows)]
        first, more = (findings[:1], findings[1:]) if straggler_of(rows[0].run) else ([], findings)
        return list(map(Verdict, [*first, " ".join(_step_sentences(rows)), *more]))

    @classmethod
    def findings(cls, rows: Sequence[Self]) -> Iterator[Finding]:
        run, passes = rows[0].run, rows[0].facts.synced_passes or 0
        if straggler := straggler_of(run):
            hosts = [info.host for info in run.ranks if info.host and info.rank in straggler.ranks]
            yield Finding(
                "late-rank",
                tuple(dict.fromkeys(hosts)),
                _straggler_message(straggler, rows, hosts),
                _REMEDIES[straggler.cause],
                # A single step may be a transient disturbance.
                fault=rows[0].steps > 1,
                run_ids=(run.run_id,),
                ranks=straggler.ranks,
            )
        if passes > 1:
            yield Finding(
                "accumulation-syncs",
                tuple(run.hosts),
                f"DDP all-reduces the gradients {passes} times per step in {run_name(run)}.",
                "If that is gradient accumulation, run all passes but the last under no_sync().",
                fault=False,
                run_ids=(run.run_id,),
            )


def _straggler_message(
    straggler: Straggler, rows: Sequence[JobStepsSummary], hosts: Sequence[str]
) -> str:
    run, others = rows[0].run, [row for row in rows if row.rank not in straggler.ranks]
    who = capitalized(rank_list(straggler.ranks)) + (f" on {few(hosts)}" if hosts else "")
    among = f" of the {len(rows)} traced ranks" if run.stored_ranks else ""
    where = f" in {run.log}" if run.log else ""
    is_one, on_cpu = len(straggler.ranks) == 1, run.world.on_cpu
    doing = {
        "host": "in host code outside operators" if on_cpu else "with the GPU waiting for the host",
        "data-loader": "waiting for the data loader",
        "compute": "in compute" if on_cpu else "in slower kernels",
    }[straggler.cause]
    waiting = sum(row.wait_s for row in others) / sum(row.comm_s for row in others)
    return (
        f"{who} {'is the straggler' if is_one else 'are the stragglers'}{among}{where}: "
        f"{format_seconds(straggler.late_s)} late in a step of {format_seconds(rows[0].time_s)}. "
        f"Waiting is {percent(waiting)} of the other ranks' communication, and neither a faster "
        f"network nor another bucket size shortens it. {'It spends' if is_one else 'They spend'} "
        f"{format_seconds(straggler.cause_s)} per step more than the others {doing}."
    )


def _step_sentences(rows: Sequence[JobStepsSummary]) -> Iterator[str]:
    """Of the rank with the median exposed time."""
    row = sorted(rows, key=lambda one: one.exposed_s)[len(rows) // 2]
    step = format_seconds(row.time_s)
    if not row.comm_s:
        yield f"A step takes {step}, and the trace shows no communication."
    elif row.comm_s < NEGLIGIBLE_SHARE * row.time_s:
        yield f"Communication is negligible: {format_seconds(row.comm_s)} in a step of {step}."
    else:
        on_rank = f" on rank {row.rank}, the median" if len(rows) > 1 else ""
        yield (
            f"Exposed communication is {percent(row.exposed_share)} of the step{on_rank} "
            f"({format_seconds(row.exposed_s)} of {step}); compute runs during "
            f"{percent(row.timeline_overlap)} of the communication."
        )
        if row.wait_s is not None and row.wait_s > NOTABLE_SHARE * row.comm_s:
            transfers = format_seconds(float(np.median([r.comm_s - r.wait_s for r in rows])))
            yield f"Without waiting for other ranks, the transfers take {transfers} per step."
            if row.wait_s > NOTABLE_SHARE * row.time_s and not straggler_of(row.run):
                advice = "Trace more steps to find a straggler."
                yield "No rank is consistently the last." if row.steps > 1 else advice
    if row.loader_s > NOTABLE_SHARE * row.time_s and not row.late_s:
        yield f"Waiting for the data loader is {percent(row.loader_s / row.time_s)} of the step."
    host_s = row.idle_s - row.loader_s
    if not row.run.world.on_cpu and host_s > HOST_BOUND_SHARE * row.time_s:
        yield (
            f"The GPU runs no kernel for {percent(host_s / row.time_s)} of the step, while it "
            "waits for the host or for memory copies."
        )


SUMMARY = JobStepsSummary
