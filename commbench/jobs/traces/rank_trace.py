"""Reduces a trace file to a small record per rank, so that its events need not be kept."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from commbench.core.errors import InputError, UnknownInputError
from commbench.core.results import SourceFile
from commbench.core.world import MAX_RANKS
from commbench.jobs.intervals import union
from commbench.jobs.record import WORK_KINDS, Call, CommKernel, Gap, RankRecord, Step
from commbench.jobs.traces.backward import ddp_of
from commbench.jobs.traces.calls import calls_of
from commbench.jobs.traces.comm_kernels import COMM_OPERATOR, comm_kernels
from commbench.jobs.traces.events import Distributed, Recording, TraceFile, decode_trace
from commbench.jobs.traces.gpu_work import GpuWork, gpu_work
from commbench.jobs.traces.known_kernels import known_kernel
from commbench.jobs.traces.lockstep import OpenKernels, open_kernels
from commbench.jobs.traces.origins import Origins
from commbench.jobs.traces.packing import with_packing
from commbench.jobs.traces.phases import host_phases
from commbench.jobs.traces.rank_events import RankEvents, by_rank
from commbench.jobs.traces.steps import Steps, find_steps, of_whole_steps
from commbench.jobs.traces.tensors import input_tensors
from commbench.jobs.traces.work import host_work_s, work_of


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
    versions: dict[str, str]
    # None on the CPU.
    gpu: str | None
    backend: str
    # The profiler's number for the first step.
    first_step: int | None
    # Of an inference server's steps.
    step_kinds: Sequence[str | None]
    record: RankRecord
    comm_kernels: tuple[CommKernel, ...]
    open_kernels: OpenKernels
    gaps: frozenset[Gap]


def read_trace(
    text: bytes | bytearray, path: PurePath, source_file: SourceFile, given: re.Pattern[str] | None
) -> list[RankTrace]:
    """`given` matches the names of further kernels that communicate."""
    file = decode_trace(text)
    if not (ranks := by_rank(file.trace_events)):
        raise UnknownInputError
    file.trace_events.clear()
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
        _reduce(file, of_whole_steps(events), rank, path, source_file, given)
        for rank, events in numbered.items()
    ]


def _reduce(
    file: TraceFile,
    events: RankEvents,
    rank: int | None,
    path: PurePath,
    source_file: SourceFile,
    given: re.Pattern[str] | None,
) -> RankTrace:
    if events.named("nccl:") and not events.kernels:
        raise InputError(
            "it has no GPU kernels, and the host's NCCL calls only show the time to enqueue them; "
            "record with activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]"
        )
    # A copy engine can move data between GPUs without a kernel.
    peer_copies = [one for one in events.copies if known_kernel(one.name)]
    gpu = gpu_work(events, events.kernels + peer_copies)
    steps, kernels = find_steps(events, gpu), comm_kernels(events, gpu, given)
    comm, compute = gpu.split_by(kernels)
    phases, origins = host_phases(events, steps), Origins(file.distributed_info, rank or 0)
    calls = with_packing(calls_of(events, comm, compute, kernels, origins, steps, phases), events)
    ddp, ddp_gap = ddp_of(events, compute, steps, calls)
    on_device = {name: union(gpu.finished_s(spans)) for name, spans in phases.items()}
    record = RankRecord(
        origin_s=file.base_time_nanoseconds / 1e9 + events.origin_us / 1e6,
        steps=tuple(_numbered(steps, events, gpu, file.commbench)),
        calls=tuple(calls),
        work=dict.fromkeys(WORK_KINDS, union()) | work_of(events, comm, compute, steps) | on_device,
        ddp=ddp,
    )
    content = repr((rank, events.origin_us)).encode() + gpu.spans.tobytes()
    content += events.spans(events.named("gloo:")).tobytes() + steps.windows.tobytes()
    return RankTrace(
        path=path,
        source_file=source_file,
        rank=rank,
        digest=hashlib.sha256(content).hexdigest(),
        distributed=file.distributed_info,
        recording=file.commbench,
        host=file.host_name,
        versions=file.versions,
        gpu=_gpu_name(file, events),
        backend=_backend(file, events, calls),
        first_step=steps.first_number,
        step_kinds=steps.kinds,
        record=record,
        comm_kernels=tuple(kernels.values()),
        open_kernels=open_kernels(compute, steps, origins.only_group),
        gaps=frozenset(filter(None, [*_gaps(file, events, comm, steps, calls), ddp_gap])),
    )


def _numbered(
    steps: Steps, events: RankEvents, gpu: GpuWork, recording: Recording | None
) -> Iterator[Step]:
    first = 1 if steps.first_number is None else steps.first_number
    first = recording.skip + 1 if recording and recording.skip else first
    skipped = steps.indices_at(events.spans(events.named("commbench::skipped update"))[:, 0])
    hosts_s = host_work_s(events, gpu, steps).tolist()
    for index, (start_s, end_s) in enumerate(steps.windows.tolist()):
        yield Step(start_s, end_s, first + index, index in skipped, hosts_s[index])


def _gpu_name(file: TraceFile, events: RankEvents) -> str | None:
    if not events.kernels:
        return None
    ((used, _),) = Counter(str(kernel.args.device) for kernel in events.kernels).most_common(1)
    return next((one.name for one in file.device_properties if str(one.id) == used), "")


def _backend(file: TraceFile, events: RankEvents, calls: Sequence[Call]) -> str:
    stated = file.distributed_info.backend
    if any(call.kernel for call in calls) or (events.kernels and "nccl" in (stated or "")):
        return "nccl"
    return "gloo" if calls else stated or "none"


def _gaps(
    file: TraceFile, events: RankEvents, comm: GpuWork, steps: Steps, calls: Sequence[Call]
) -> Iterator[Gap]:
    has_graphs = any(one and "Graph" in one.name for one in comm.launches)
    if not (events.has_host_events or has_graphs):
        yield "host-events"
    yield from (gap for gap in steps.gaps if events.has_host_events or gap != "steps")
    if file.commbench and file.commbench.has_other_callers and not events.kernels:
        yield "other-threads"
    if events.named("nccl:") and not comm.events:
        yield "comm-kernels"
    unsized = [call for call in calls if call.elements is None and call.operation != "barrier"]
    if has_graphs and any(call.kernel and call.role != "ep" for call in unsized):
        yield "graph-sizes"
    # Shapes help only where an operator made the call, and they were not recorded.
    operators = [*events.matching(COMM_OPERATOR), *events.named("gloo:")]
    if unsized and operators and not file.commbench and not any(map(input_tensors, operators)):
        yield "shapes"
