"""Reduces a trace file to a small record per rank, so that its events need not be kept."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import starmap
from pathlib import PurePath

from commbench.core.errors import InputError, UnknownInputError
from commbench.core.results import SourceFile
from commbench.core.world import MAX_RANKS
from commbench.jobs.intervals import as_intervals, union
from commbench.jobs.record import COMPUTE, LOADER, Call, Gap, RankRecord, Step
from commbench.jobs.traces.backward import ddp_of
from commbench.jobs.traces.calls import calls_of
from commbench.jobs.traces.events import Distributed, Recording, TraceFile, decode_trace
from commbench.jobs.traces.rank_events import RankEvents, by_rank
from commbench.jobs.traces.steps import Steps, find_steps, of_whole_steps


@dataclass(frozen=True, eq=False)
class RankTrace:
    path: PurePath
    source_file: SourceFile
    # None if neither the trace nor its name says.
    rank: int | None
    # Recognizes a copy.
    digest: str
    distributed: Distributed
    recording: Recording | None
    host: str
    # None on the CPU.
    gpu: str | None
    backend: str
    # The profiler's name for the first step.
    first_step: str | None
    record: RankRecord
    gaps: frozenset[Gap]


def read_trace(text: str, path: PurePath, source_file: SourceFile) -> list[RankTrace]:
    file = decode_trace(text)
    if not (ranks := by_rank(file.trace_events)):
        raise UnknownInputError
    named = re.search(r"(?:rank|worker)[-_]?([0-9]{1,6})(?![0-9])", path.name, re.IGNORECASE)
    stated = file.distributed_info.rank
    own = stated if stated is not None else int(named[1]) if named else None
    numbered = {own if rank is None else rank: events for rank, events in ranks.items()}
    size = file.distributed_info.world_size
    if not all(0 <= (rank or 0) < min(size or MAX_RANKS, MAX_RANKS) for rank in numbered):
        raise InputError("the trace is damaged (its rank is not one of the job's)")
    if (size or 0) > MAX_RANKS:
        raise InputError(f"it names more than the limit of {MAX_RANKS:,} ranks")
    return [
        _reduce(file, of_whole_steps(events), rank, path, source_file)
        for rank, events in numbered.items()
    ]


def _reduce(
    file: TraceFile, events: RankEvents, rank: int | None, path: PurePath, source_file: SourceFile
) -> RankTrace:
    if events.named("nccl:") and not events.kernels:
        raise InputError(
            "it has no GPU kernels, and the host's NCCL calls only show the time to enqueue them; "
            "record with activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]"
        )
    steps, compute = find_steps(events), events.compute
    calls = calls_of(events, steps, file.distributed_info.groups)
    ddp, ddp_gap = ddp_of(events, steps, calls)
    record = RankRecord(
        origin_s=file.base_time_nanoseconds / 1e9 + events.origin_us / 1e6,
        steps=tuple(starmap(Step, steps.windows.tolist())),
        calls=tuple(calls),
        work={COMPUTE: compute, LOADER: events.loading},
        ddp=ddp,
    )
    comm = union(as_intervals((call.start_s, call.end_s) for call in calls))
    content = repr((rank, events.origin_us)).encode() + compute.tobytes() + comm.tobytes()
    return RankTrace(
        path=path,
        source_file=source_file,
        rank=rank,
        digest=hashlib.sha256(content).hexdigest(),
        distributed=file.distributed_info,
        recording=file.commbench,
        host=file.host_name,
        gpu=_gpu_name(file, events),
        backend=_backend(file, events),
        first_step=steps.first_number,
        record=record,
        gaps=frozenset(filter(None, [*_gaps(events, steps, calls), ddp_gap])),
    )


def _gpu_name(file: TraceFile, events: RankEvents) -> str | None:
    if not events.kernels:
        return None
    ((used, _),) = Counter(str(kernel.args.device) for kernel in events.kernels).most_common(1)
    return next((one.name for one in file.device_properties if str(one.id) == used), "")


def _backend(file: TraceFile, events: RankEvents) -> str:
    if events.comm_kernels:
        return "nccl"
    return "gloo" if events.named("gloo:") else file.distributed_info.backend or "none"


def _gaps(events: RankEvents, steps: Steps, calls: list[Call]) -> Iterator[Gap]:
    if not events.has_host_events:
        yield "host-events"
    elif steps.gap:
        yield steps.gap
    if events.named("nccl:") and not events.comm_kernels:
        yield "comm-kernels"
    sized = (call for call in calls if call.operation != "barrier")
    if events.has_host_events and all([call.elements is None for call in sized] or [False]):
        yield "shapes"
