"""The replay command: plans a case for each of a traced job's collectives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self, cast

from commbench.benchmarks.collectives.case import ISOLATED, CollectiveCase
from commbench.benchmarks.collectives.spec import CollectivePlanner
from commbench.core.benchmark import Benchmark
from commbench.core.collective import DTYPES, FLOAT8_TYPES, Collective
from commbench.core.collectives import COLLECTIVES
from commbench.core.errors import UsageError
from commbench.core.files import user_path
from commbench.core.grouping import group_by
from commbench.core.settings import Setting, Values, stored
from commbench.core.units import NATIVE
from commbench.jobs.running.options import PANEL
from commbench.text.numbers import format_bytes
from commbench.text.wording import few, note

if TYPE_CHECKING:
    from commbench.jobs.totals import CallKind, CallTotal

MAX_REPLAYED = 24


@dataclass(frozen=True)
class InJob:
    """What the traces said of a collective. Times are means per call."""

    run_id: str
    backend: str
    device_model: str
    link: str
    world_size: int
    # 0 if the traces do not name their hosts, or are of only some ranks.
    hosts: int
    group_size: int
    calls_per_step: float
    time_s: float
    wait_s: float | None
    transfer_s: float | None
    concurrent_share: float


@dataclass(frozen=True, kw_only=True)
class ReplayCase(CollectiveCase):
    operation: str = stored("allreduce", since=8, compared=True)
    #: The distance between the ranks of a process group.
    group_stride: int | None = stored(since=8, compared=True)

    in_job: InJob | None = stored(since=8)

    axis_title = "collective"
    # All groups run at once, as in the job, and the slowest counts.
    has_row_per_group = False

    @property
    def collective(self) -> Collective:
        return COLLECTIVES[self.operation]

    def rank_groups(self, hosts: Sequence[str]) -> list[list[int]]:
        size, stride = self.group_size or len(hosts), self.group_stride or 1
        firsts = (rank for rank in range(len(hosts)) if rank % (size * stride) < stride)
        return [list(range(first, first + size * stride, stride)) for first in firsts]

    def check_stored(self, ranks: int, is_ok: bool) -> None:
        super().check_stored(ranks, is_ok)
        if self.operation not in COLLECTIVES or self.in_job is None:
            raise ValueError("the job's collective is missing")

    def of_any_collective(self) -> Self:
        return type(self)(benchmark=self.benchmark, link=self.link, mode=self.mode)

    @property
    def variant(self) -> str:
        return self.operation

    @property
    def variant_name(self) -> str:
        return f"{self.operation} of {format_bytes(self.size_bytes)}"

    subject = short_name = variant_name


class ReplayPlanner(CollectivePlanner):
    emulates_link = False
    # A job's calls are timed one by one.
    default_mode = ISOLATED

    def prepare(self) -> None:
        from commbench.jobs.call_totals import call_totals
        from commbench.jobs.record import Job
        from commbench.loading import load_results

        path = self.options["results"]
        found = load_results([user_path(path)], note)
        jobs = [one for one in found if isinstance(one, Job) and call_totals(one)]
        if not jobs:
            raise UsageError(
                f"{path} has no collectives of a training job. Record some with commbench profile "
                "-- COMMAND, or commbench import TRACES."
            )
        self._job = job = jobs[-1]
        self._totals = call_totals(job)
        if len(jobs) > 1:
            self.notes.append(
                f"Of {len(jobs)} jobs, the latest is replayed: {job.path}. Name a file for another."
            )
        if self.world.world_size == 1:
            raise UsageError("replay needs 2 ranks or more: a single rank sends nothing.")
        if (link := job.link) != NATIVE and not self.options["link"]:
            self.notes.append(f"The job ran on an emulated link. For the same, add --link {link}.")

    def sweeps(self, link: str) -> Iterator[Sequence[CollectiveCase]]:
        cases, left_out = [], []
        # Groups of the same shape, such as each host's, are replayed together.
        for (shape, size, stride), totals in group_by(self._totals, _shape).items():
            try:
                case = self._case(link, shape, size, stride)
                self.check_supported(case)
                cases.append(replace(case, in_job=self._in_job(totals, size)))
            except UsageError as error:
                left_out.append(f"{shape.name} ({str(error).rstrip('.')})")
        if not cases:
            raise UsageError(f"No collective of the job can be replayed: {few(left_out, 4, '; ')}.")
        if left_out:
            self.notes.append(f"Not replayed: {few(left_out, 4, '; ')}.")
        if len(cases) > MAX_REPLAYED:
            self.notes.append(
                f"Of {len(cases)} collectives, the {MAX_REPLAYED} most costly are replayed."
            )
        return ([case] for case in cases[:MAX_REPLAYED])

    def _case(self, link: str, traced: CallKind, size: int, stride: int) -> ReplayCase:
        collective = COLLECTIVES.get(traced.operation)
        if not collective:
            raise UsageError("commbench has no such benchmark")
        if not traced.size_bytes:
            raise UsageError("the trace has no size; record with record_shapes=True")
        ranks = self.world.world_size
        is_grouped = (
            1 < size < self._job.world.world_size and size < ranks and not ranks % (size * stride)
        )
        # Other types are sent as bytes.
        dtype = traced.dtype if traced.dtype in DTYPES.keys() - FLOAT8_TYPES else "uint8"
        parts = (size if is_grouped else ranks) if collective.sharded else 1
        unit_bytes = DTYPES[str(dtype)].size_bytes * parts
        case = self.template(
            link,
            operation=traced.operation,
            dtype=dtype,
            op="sum" if collective.reduces else None,
            root=0 if collective.rooted else None,
            groups=str(size) if is_grouped else None,
            group_size=size if is_grouped else None,
            group_stride=stride if is_grouped else None,
        )
        size_bytes = max(traced.size_bytes // unit_bytes, 1) * unit_bytes
        return cast(ReplayCase, case.sized(size_bytes, traced.size_bytes, self.world.backend))

    def _in_job(self, totals: Sequence[CallTotal], group_size: int) -> InJob:
        job = self._job

        def mean(name: str) -> float | None:
            known = [value for one in totals if (value := getattr(one, name)) is not None]
            return sum(known) / len(known) if known else None

        return InJob(
            job.run_id,
            job.world.backend,
            job.ranks[0].device_model or job.world.device,
            job.link,
            job.world.world_size,
            len(job.hosts) if job.has_all_ranks else 0,
            group_size or job.world.world_size,
            (mean("calls") or 0) / job.steps,
            mean("time_s") or 0.0,
            mean("wait_s"),
            mean("transfer_s"),
            mean("concurrent_share") or 0.0,
        )


def _shape(total: CallTotal) -> tuple[CallKind, int, int]:
    """The collective in any group, that group's size, and the distance between its ranks."""
    kind = total.kind
    first, second, *_ = kind.members if kind.members and len(kind.members) > 1 else (0, 1)
    return replace(kind, members=None), kind.group_size or 0, max(second - first, 1)


_OF_JOB = "takes that from the job"
BENCHMARKS = [
    Benchmark(
        name="replay",
        help="Time a traced job's own collectives alone, beside their times in the job.",
        panel=PANEL,
        case=ReplayCase,
        planner=ReplayPlanner,
        options={
            "results": Setting(
                Values("RESULTS"), "The job's result file, or a folder with it.", "results"
            )
        },
        argument="results",
        without={
            **dict.fromkeys(("dtype", "op", "root", "groups"), _OF_JOB),
            "algo": "uses the library's own algorithm",
            "compute": "times the collectives alone",
        },
    )
]
