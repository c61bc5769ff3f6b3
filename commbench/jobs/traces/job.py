"""Makes a job of its ranks' traces."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import PurePath

from commbench.core.device import CPU, GPU
from commbench.core.redaction import redacted_command, redacted_text
from commbench.core.results import IMPORTED, RankInfo
from commbench.core.world import WorldShape
from commbench.jobs.record import Gap, Job, TracedGroup
from commbench.jobs.traces.rank_trace import RankTrace
from commbench.text.wording import encodable

# A trace's clock tells the date only if it is within these years.
_PLAUSIBLE_S = range(1_400_000_000, 4_000_000_000)


def job_of(traces: Mapping[int, RankTrace], written_at: datetime, ranks: int | None = None) -> Job:
    """`written_at` and `ranks` are for traces that do not state their date and the job's size."""
    first, *_ = own = list(traces.values())
    used = dict.fromkeys(call.group for trace in own for call in trace.record.calls)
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
        world=WorldShape(first.backend, CPU if first.gpu is None else GPU, size),
        ranks=tuple(_rank_info(rank, trace) for rank, trace in traces.items()),
        source=IMPORTED,
        log=encodable(PurePath(redacted_text(common)).name) or "traces",
        source_files=tuple(dict.fromkeys(trace.source_file for trace in own)),
        trace_gaps=(),
        groups=tuple(one for one in dict.fromkeys([*listed, *used]) if one != TracedGroup()),
        records={rank: trace.record for rank, trace in traces.items()},
    )
    job = replace(job, trace_gaps=tuple(sorted(set(_gaps(job, own)))))
    if not (recording := first.recording):
        return job
    known = {name: getattr(recording, name) for name in ("link", "pin", "threads", "unprofiled_s")}
    command = redacted_command(recording.command.split() or [""])
    return replace(job, command=command, source=Job.source, log=None, **known)


def _gaps(job: Job, traces: list[RankTrace]) -> Iterator[Gap]:
    for trace in traces:
        yield from trace.gaps
        if trace.rank is None and trace.record.calls:
            yield "rank-numbers"
        if len(trace.record.steps) > job.steps:
            yield "uneven-steps"
    if any(call.group.size is None for call in traces[0].record.calls):
        if job.has_subgroups:
            yield "subgroups"
        elif not traces[0].distributed.groups:
            yield "groups"


def _rank_info(rank: int, trace: RankTrace) -> RankInfo:
    if trace.recording:
        return replace(trace.recording.rank_info, rank=rank)
    version = trace.distributed.nccl_version
    versions = {"nccl": version} if version else {}
    return RankInfo(rank, trace.host, trace.gpu or "", None, None, None, versions, {})
