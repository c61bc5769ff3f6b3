"""Makes a job of its ranks' traces."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import PurePath

import numpy as np

from commbench.core.device import CPU, GPU
from commbench.core.grouping import group_by
from commbench.core.redaction import redacted_command, redacted_text
from commbench.core.results import IMPORTED, RankInfo
from commbench.core.world import WorldShape
from commbench.jobs.intervals import within
from commbench.jobs.matching import has_subgroups
from commbench.jobs.record import CommKernel, Gap, Job, RankRecord, TracedGroup, UnknownKernel
from commbench.jobs.traces.known_kernels import also_computes, suspicion
from commbench.jobs.traces.lockstep import EVIDENCE, in_lockstep, with_calls_of
from commbench.jobs.traces.rank_trace import RankTrace
from commbench.jobs.traces.steps import MIXED
from commbench.text.wording import encodable

# A trace's clock tells the date only if it is within these years.
_PLAUSIBLE_S = range(1_400_000_000, 4_000_000_000)
MOST_UNKNOWN_KERNELS = 3


def jobs_of(
    traces: Mapping[int, RankTrace], written_at: datetime, ranks: int | None = None
) -> list[Job]:
    """An inference server gives a job for each kind of step, since their figures must not mix."""
    job = job_of(traces, written_at, ranks)
    # A rank with no request takes part in the others' step.
    kinds = [
        None if not own else own.pop() if len(own) == 1 else MIXED
        for by_rank in zip(*(trace.step_kinds for trace in traces.values()), strict=False)
        for own in [set(by_rank) - {None}]
    ]
    by_kind = group_by(range(len(kinds)), kinds.__getitem__)
    return [_of_steps(job, kind, steps) for kind, steps in by_kind.items() if kind] or [job]


def _of_steps(job: Job, kind: str, steps: Sequence[int]) -> Job:
    indices, records = {old: new for new, old in enumerate(steps)}, {}
    for rank, record in job.records.items():
        calls = (
            replace(one, step=indices[one.step]) for one in record.calls if one.step in indices
        )
        records[rank] = RankRecord(
            record.origin_s,
            tuple(record.steps[index] for index in steps),
            tuple(calls),
            {name: within(spans, record.windows[steps]) for name, spans in record.work.items()},
            ddp=None,
        )
    return replace(job, run_id=f"{job.run_id}-{kind}", step_kind=kind, records=records)


def job_of(traces: Mapping[int, RankTrace], written_at: datetime, ranks: int | None = None) -> Job:
    """`written_at` and `ranks` are for traces that do not state their date and the job's size."""
    first, *_ = own = list(traces.values())
    found = in_lockstep([(trace.open_kernels, trace.record) for trace in own])
    records = {r: with_calls_of(found, one.open_kernels, one.record) for r, one in traces.items()}
    kernels = [*(kernel for trace in own for kernel in trace.comm_kernels)]
    kernels += (CommKernel(name, EVIDENCE, also_computes(name)) for name in found)
    used = dict.fromkeys(call.group for record in records.values() for call in record.calls)
    listed = (group for trace in own for group in trace.distributed.groups.values())
    stated = first.distributed.world_size or ranks or max((g.size or 0 for g in used), default=0)
    size = max(stated, max(traces) + 1)
    digests = "".join(trace.digest for trace in own) + str(size)
    common = os.path.commonpath([os.path.abspath(trace.path) for trace in own])  # noqa: PTH100
    is_dated = (origin_s := int(first.record.origin_s)) in _PLAUSIBLE_S
    job = Job(
        run_id=f"trace-{hashlib.sha256(digests.encode()).hexdigest()[:12]}",
        started_at=datetime.fromtimestamp(origin_s, UTC) if is_dated else written_at,
        undated=not is_dated,
        label=None,
        command="torch.profiler",
        world=WorldShape(
            "nccl" if found else first.backend, CPU if first.gpu is None else GPU, size
        ),
        ranks=tuple(_rank_info(rank, trace) for rank, trace in traces.items()),
        source=IMPORTED,
        log=encodable(PurePath(redacted_text(common)).name) or "traces",
        source_files=tuple(dict.fromkeys(trace.source_file for trace in own)),
        trace_gaps=(),
        groups=tuple(one for one in dict.fromkeys([*listed, *used]) if one != TracedGroup()),
        records=records,
        comm_kernels=tuple({one.name: one for one in kernels}.values()),
        unknown_kernels=_unknown_kernels(first, found),
    )
    job = replace(job, trace_gaps=tuple(sorted(set(_gaps(job, own)))))
    if not (recording := first.recording):
        return job
    known = {name: getattr(recording, name) for name in ("link", "pin", "threads", "untraced_s")}
    command = redacted_command(recording.command.split() or [""])
    return replace(job, command=command, source=Job.source, log=None, **known)


def _unknown_kernels(trace: RankTrace, recognized: Sequence[str]) -> tuple[UnknownKernel, ...]:
    total_s, runs = trace.record.steps_s.sum(), trace.open_kernels.runs
    found = (
        UnknownKernel(name, float(np.diff(own[:, :2]).sum() / total_s))
        for name, own in runs.items()
        if name not in recognized
    )
    return tuple(sorted(found, key=suspicion, reverse=True)[:MOST_UNKNOWN_KERNELS])


def _gaps(job: Job, traces: list[RankTrace]) -> Iterator[Gap]:
    for trace in traces:
        yield from trace.gaps
        if trace.rank is None and trace.record.calls:
            yield "rank-numbers"
        if len(trace.record.steps) > job.steps:
            yield "uneven-steps"
    if any(call.group.size is None for call in next(iter(job.records.values())).calls):
        yield "subgroups" if has_subgroups(job) else "groups"


def _rank_info(rank: int, trace: RankTrace) -> RankInfo:
    if trace.recording:
        info = trace.recording.rank_info
        return replace(info, rank=rank, versions={**trace.versions, **info.versions})
    return RankInfo(rank, trace.host, trace.gpu or "", None, None, None, trace.versions, {})
