"""Reduces a trace file to a small record per rank, so that its events need not be kept."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from commbench.benchmarks.job_steps.spec import COMPUTE, LOADER, Gap
from commbench.core.results import Floats, SourceFile
from commbench.importers.log_text import LogError, NoLogError
from commbench.importers.logged import MAX_RANKS
from commbench.importers.sources import Content
from commbench.importers.traces.backward import DdpStep, ddp_steps
from commbench.importers.traces.calls import Call, calls_of
from commbench.importers.traces.events import Distributed, Recording, TraceFile, decode_trace
from commbench.importers.traces.intervals import as_intervals, covered_s, union
from commbench.importers.traces.rank_events import RankEvents, by_rank
from commbench.importers.traces.steps import Steps, find_steps, of_whole_steps

# A timeline does not show gaps shorter than this fraction of a step.
RESOLUTION = 1 / 2000


@dataclass(frozen=True, eq=False)
class RankTrace:
    path: PurePath
    source_file: SourceFile
    # None if neither the trace nor its name says.
    rank: int | None
    # Recognizes a copy.
    digest: str
    # Since the Unix epoch, if the trace has a base time or is of the old format.
    origin_s: float
    distributed: Distributed
    recording: Recording | None
    host: str
    # None on the CPU.
    gpu: str | None
    backend: str
    steps: Steps
    # Seconds per step, by the name of their samples.
    samples: dict[str, Floats]
    calls: list[Call]
    # The compute that overlaps communication, exactly; and all activity, coarsely.
    concurrent_compute: Floats
    activity: dict[str, Floats]
    ddp: dict[int, DdpStep]
    gaps: frozenset[Gap]


def read_trace(content: Content, path: PurePath) -> list[RankTrace]:
    file = decode_trace(content.text)
    if not (ranks := by_rank(file.trace_events)):
        raise NoLogError
    named = re.search(r"(?:rank|worker)[-_]?([0-9]{1,6})(?![0-9])", path.name, re.IGNORECASE)
    stated = file.distributed_info.rank
    own = stated if stated is not None else int(named[1]) if named else None
    numbered = {own if rank is None else rank: events for rank, events in ranks.items()}
    size = file.distributed_info.world_size
    if not all(0 <= (rank or 0) < min(size or MAX_RANKS, MAX_RANKS) for rank in numbered):
        raise LogError("the trace is damaged (its rank is not one of the job's)")
    if (size or 0) > MAX_RANKS:
        raise LogError(f"it names more than the limit of {MAX_RANKS:,} ranks")
    return [
        _reduce(file, of_whole_steps(events), rank, path, content.file)
        for rank, events in numbered.items()
    ]


def _reduce(
    file: TraceFile, events: RankEvents, rank: int | None, path: PurePath, source_file: SourceFile
) -> RankTrace:
    if events.named("nccl:") and not events.kernels:
        raise LogError(
            "it has no GPU kernels, and the host's NCCL calls only show the time to enqueue them; "
            "record with activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]"
        )
    steps, calls = find_steps(events), calls_of(events, file.distributed_info.groups)
    compute, loading = events.compute, events.loading
    comm = union(as_intervals((call.start_s, call.end_s) for call in calls))
    compute_s, comm_s, busy_s, with_loader_s = (
        covered_s(merged, steps.windows)
        for merged in (compute, comm, union(compute, comm), union(compute, comm, loading))
    )
    time_s = np.diff(steps.windows)[:, 0]
    samples = {
        "time_s": time_s,
        "compute_s": compute_s,
        "comm_s": comm_s,
        "exposed_s": np.maximum(busy_s - compute_s, 0),
        "loader_s": np.maximum(with_loader_s - busy_s, 0),
    }
    gap_s = RESOLUTION * float(np.median(time_s))
    content = repr((rank, events.origin_us)).encode() + compute.tobytes() + comm.tobytes()
    return RankTrace(
        path=path,
        source_file=source_file,
        rank=rank,
        digest=hashlib.sha256(content).hexdigest(),
        origin_s=file.base_time_nanoseconds / 1e9 + events.origin_us / 1e6,
        distributed=file.distributed_info,
        recording=file.commbench,
        host=file.host_name,
        gpu=_gpu_name(file, events),
        backend=_backend(file, events),
        steps=steps,
        samples=samples,
        calls=calls,
        concurrent_compute=compute[covered_s(comm, compute) > 0],
        activity={COMPUTE: union(compute, gap_s=gap_s), LOADER: union(loading, gap_s=gap_s)},
        ddp=ddp_steps(events, steps, calls),
        gaps=frozenset(_gaps(events, steps, calls)),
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
