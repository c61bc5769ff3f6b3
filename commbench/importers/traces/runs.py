"""Turns a job's traces into a run: its steps, its collectives, and predictions for DDP."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import PurePath
from statistics import mean

import numpy as np

from commbench.benchmarks.ddp.spec import cap_order
from commbench.benchmarks.job_buckets.spec import JobCapCase, JobCapFacts
from commbench.benchmarks.job_collectives.spec import JobCollectiveCase, JobCollectiveFacts
from commbench.benchmarks.job_steps.spec import (
    PROFILE,
    TRANSFER,
    WAIT,
    Gap,
    JobStepsCase,
    JobStepsFacts,
)
from commbench.core.device import CPU, GPU
from commbench.core.grouping import group_by
from commbench.core.plan import Sampling, World
from commbench.core.redaction import redacted_command, redacted_text
from commbench.core.results import IMPORTED, CaseResult, Floats, RankInfo, Run, Span
from commbench.core.units import NATIVE
from commbench.importers.traces.intervals import as_intervals, covered_s, union
from commbench.importers.traces.jobs import Job
from commbench.importers.traces.rank_trace import RankTrace
from commbench.importers.traces.simulating import Simulation, simulate
from commbench.importers.traces.waiting import CallGroup, Instance, match_calls
from commbench.text.wording import encodable

# A trace's clock tells the date only if it is within these years.
_PLAUSIBLE_S = range(1_400_000_000, 4_000_000_000)


class JobAnalysis:
    def __init__(self, job: Job) -> None:
        self._job, self._recording = job, job.first.recording
        self._link = self._recording.link if self._recording else NATIVE
        self._matched = match_calls(job)
        self._waits_s = {
            one.calls[rank]: wait_s
            for one in self._matched.instances
            for rank, wait_s in one.waits_s.items()
        }

    def run(self, written_at: datetime) -> Run:
        job, recording = self._job, self._recording
        results = [self._steps(), *self._collectives(), *self._predictions()]
        digests = "".join(trace.digest for trace in job.traces.values()) + str(job.world_size)
        origin_s = int(job.first.origin_s)
        paths = [trace.path for trace in job.traces.values()]
        common = os.path.commonpath([os.path.abspath(path) for path in paths])  # noqa: PTH100
        device = CPU if job.first.gpu is None else GPU
        pin, threads = (recording.pin, recording.threads) if recording else (False, 1)
        return Run(
            run_id=f"trace-{hashlib.sha256(digests.encode()).hexdigest()[:12]}",
            started_at=(
                datetime.fromtimestamp(origin_s, UTC) if origin_s in _PLAUSIBLE_S else written_at
            ),
            label=None,
            command=redacted_command(recording.command.split() or [""])
            if recording
            else "torch.profiler",
            world=World(job.first.backend, device, job.world_size, pin, threads),
            sampling=Sampling(None, None, 0.0),
            planned_cases=len(results),
            ranks=tuple(_rank_info(rank, trace) for rank, trace in job.traces.items()),
            results=tuple(replace(one, group=number) for number, one in enumerate(results)),
            outcome="complete",
            source="measured" if recording else IMPORTED,
            statistic="mean-of-trace",
            log=None if recording else encodable(PurePath(redacted_text(common)).name) or "traces",
            stored_ranks=len(job.traces) if len(job.traces) < job.world_size else None,
            source_files=tuple(dict.fromkeys(trace.source_file for trace in job.traces.values())),
            undated=origin_s not in _PLAUSIBLE_S,
        )

    def _waiting(self, trace: RankTrace) -> Floats:
        """The part of each call in which it waited for the last rank."""
        return as_intervals(
            (call.start_s, call.start_s + self._waits_s.get(call, 0.0)) for call in trace.calls
        )

    def _samples(self, trace: RankTrace) -> dict[str, Floats]:
        if not self._waits_s:
            return trace.samples
        windows, compute = trace.steps.windows, trace.concurrent_compute
        waits = self._waiting(trace)
        longest_s = np.zeros(len(windows))
        steps = np.searchsorted(windows[1:, 0], waits[:, 0], "right")
        np.maximum.at(longest_s, steps, np.diff(waits)[:, 0])
        exposed_s = covered_s(union(waits, compute), windows) - covered_s(compute, windows)
        transfers = np.column_stack([waits[:, 1], [call.end_s for call in trace.calls]])
        return trace.samples | {
            "wait_s": np.maximum(trace.samples["comm_s"] - covered_s(union(transfers), windows), 0),
            # One long wait can hide behind compute and still delay the step; short ones add up.
            "delay_s": np.maximum(longest_s, exposed_s),
        }

    @cached_property
    def _by_rank(self) -> dict[int, dict[str, Floats]]:
        return {rank: self._samples(trace) for rank, trace in self._job.traces.items()}

    def _steps(self) -> CaseResult:
        job, by_rank = self._job, list(self._by_rank.values())
        samples = {
            name: np.array([one[name][: job.steps] for one in by_rank]) for name in by_rank[0]
        }
        ddp = list(job.first.ddp.values())[-1:]
        sizes = [call.size_bytes(None) for step in ddp for call in step.buckets]
        facts = JobStepsFacts(
            trace_gaps=tuple(sorted(set(self._gaps()))),
            bucket_bytes=tuple(filter(None, sizes)) if sizes and all(sizes) else None,
            synced_passes=ddp[0].synced_passes if ddp else None,
            unprofiled_s=self._recording.unprofiled_s if self._recording else None,
        )
        case = JobStepsCase(benchmark=PROFILE, link=self._link)
        typical = int(np.argsort(samples["time_s"][0])[(job.steps - 1) // 2])
        return CaseResult(case, 0, "ok", None, samples, self._timelines(typical), facts)

    def _gaps(self) -> Iterator[Gap]:
        job, traces = self._job, self._job.traces.values()
        for trace in traces:
            yield from trace.gaps
            if trace.rank is None and trace.calls:
                yield "rank-numbers"
            if len(trace.steps.windows) > job.steps:
                yield "uneven-steps"
        if any(call.group_size is None for call in job.first.calls):
            if job.has_subgroups:
                yield "subgroups"
            elif not job.first.distributed.groups:
                yield "groups"
        steps = job.first.ddp.values()
        if steps and not self.simulation and all(step.synced_passes == 1 for step in steps):
            yield "bucket-order" if any(step.has_shapes for step in steps) else "gradient-shapes"

    def _timelines(self, step: int) -> tuple[tuple[Span, ...], ...]:
        """On one clock, as far as the ranks' offsets are known."""
        traces, offsets_s = self._job.traces, self._matched.offsets_s
        starts_s = {rank: trace.steps.windows[step, 0] for rank, trace in traces.items()}
        origin_s = min(starts_s[rank] - offset_s for rank, offset_s in offsets_s.items())
        timelines = []
        for rank, trace in traces.items():
            waits, window = self._waiting(trace), trace.steps.windows[step]
            ends_s = [call.end_s for call in trace.calls]
            lanes = {WAIT: union(waits), TRANSFER: union(np.column_stack([waits[:, 1], ends_s]))}
            shift_s = origin_s + offsets_s[rank] if rank in offsets_s else starts_s[rank]
            spans = (
                Span(step, name, start_s, end_s)
                for name, merged in (trace.activity | lanes).items()
                for start_s, end_s in (merged.clip(*window) - shift_s).tolist()
                if end_s > start_s
            )
            timelines.append(tuple(spans))
        return tuple(timelines)

    def _collectives(self) -> list[CaseResult]:
        """The most costly first."""
        covered: dict[object, float] = {}
        for trace in self._job.traces.values():
            windows = self._waiting(trace)
            windows[:, 0], windows[:, 1] = windows[:, 1], [call.end_s for call in trace.calls]
            lengths_s = np.diff(windows)[:, 0].clip(1e-9)
            shares = covered_s(trace.concurrent_compute, windows) / lengths_s
            covered |= zip(trace.calls, shares.clip(0, 1).tolist(), strict=True)
        by_case = group_by(self._matched.instances, self._case_of)
        facts = {case: _facts(own, self._job.steps, covered) for case, own in by_case.items()}
        ordered = sorted(facts, key=lambda case: -facts[case].total_s)
        return [CaseResult(case, 0, "ok", facts=facts[case]) for case in ordered]

    def _case_of(self, instance: Instance) -> JobCollectiveCase:
        group: CallGroup = instance.group
        is_world = group.size == self._job.world_size
        return JobCollectiveCase(
            benchmark=PROFILE,
            link=self._link,
            operation=instance.first.operation,
            dtype=instance.first.dtype,
            size_bytes=instance.size_bytes or 0,
            requested_bytes=instance.size_bytes,
            participants=group.size,
            members=None if is_world else tuple(group.members) or None,
        )

    @cached_property
    def simulation(self) -> Simulation | None:
        waits_s = {
            rank: one.get("delay_s", np.zeros(1)).sum() for rank, one in self._by_rank.items()
        }
        transfers_s = {
            call: one.transfer_s
            for one in self._matched.instances
            if one.transfer_s is not None
            for call in one.calls.values()
        }
        return simulate(self._job.traces[min(waits_s, key=waits_s.__getitem__)], transfers_s)

    def _predictions(self) -> Iterator[CaseResult]:
        if not (simulation := self.simulation):
            return
        search, in_use = simulation.search, simulation.cap_in_use
        template = JobCapCase(benchmark=PROFILE, link=self._link, size_bytes=simulation.size_bytes)
        for cap in sorted(
            {*search.curve(), search.best_even_cap, "default", in_use}, key=cap_order
        ):
            facts = JobCapFacts(
                predicted_s=search.predicted_s(cap),
                predicted_overlap=simulation.overlap(cap),
                bucket_bytes=search.bucket_bytes(cap),
            )
            yield CaseResult(
                replace(template.chunked(cap), in_use=cap == in_use), 0, "ok", facts=facts
            )


def file_name(run: Run) -> str:
    return f"{PROFILE}-{run.run_id}.parquet"


def _facts(
    instances: Sequence[Instance], steps: int, covered: dict[object, float]
) -> JobCollectiveFacts:
    calls_by_rank = Counter(rank for one in instances for rank in one.calls)
    # So that the time is the sum of the wait and the transfer.
    matched = [one for one in instances if one.waits_s] or instances
    calls = [call for one in matched for call in one.calls.values()]
    waits_s = [wait_s for one in instances for wait_s in one.waits_s.values()]
    transfers_s = [one.transfer_s for one in instances if one.transfer_s]
    return JobCollectiveFacts(
        reported_s=max(float(np.mean([call.time_s for call in calls])), 1e-9),
        calls=max(calls_by_rank.values()),
        traced_steps=steps,
        traced_members=len(calls_by_rank),
        mean_wait_s=float(np.mean(waits_s)) if waits_s else None,
        mean_transfer_s=float(np.mean(transfers_s)) if transfers_s else None,
        concurrent_share=mean(covered[call] for call in calls),
    )


def _rank_info(rank: int, trace: RankTrace) -> RankInfo:
    if trace.recording:
        return replace(trace.recording.rank_info, rank=rank)
    version = trace.distributed.nccl_version
    versions = {"nccl": version} if version else {}
    return RankInfo(rank, trace.host, trace.gpu or "", None, None, None, versions, {})
