"""How a job's collectives are stored: a case for each kind, size and process group."""

from dataclasses import dataclass

from commbench.benchmarks.collectives.table import COLLECTIVES
from commbench.benchmarks.job_steps.spec import PANEL, PROFILE, JobCase
from commbench.core.benchmark import Benchmark
from commbench.core.case import Facts
from commbench.core.collective import Collective
from commbench.core.settings import stored
from commbench.text.numbers import format_bytes
from commbench.text.wording import joined, rank_list

UNKNOWN = "unknown"
# No rank can finish these before all have started them.
END_TOGETHER = ("allreduce", "allgather", "reduce-scatter", "alltoall", "barrier")
ROOTED = tuple(name for name, one in COLLECTIVES.items() if one.rooted)


@dataclass(frozen=True, kw_only=True)
class JobCollectiveFacts(Facts):
    """`reported_s` and the other times are means per call, over the traced ranks."""

    # Per rank, in all steps.
    calls: int | None = stored(since=8)
    traced_steps: int | None = stored(since=8)
    traced_members: int | None = stored(since=8)
    mean_wait_s: float | None = stored(since=8)
    mean_transfer_s: float | None = stored(since=8)
    # The fraction of a transfer during which compute ran.
    concurrent_share: float | None = stored(since=8)

    @property
    def total_s(self) -> float:
        return (self.calls or 0) * (self.reported_s or 0.0)


@dataclass(frozen=True, kw_only=True)
class JobCollectiveCase(JobCase):
    """Its `size_bytes` is 0 where the trace has no sizes."""

    scope: str | None = stored("collective", since=8, compared=True)
    operation: str = stored(UNKNOWN, since=8, compared=True)
    # The size of its process group, and the ranks unless they are all of the job's or unknown.
    participants: int | None = stored(since=8)
    members: tuple[int, ...] | None = stored(since=8, compared=True)

    facts = JobCollectiveFacts
    axis = ("operation", "size_bytes", "requested_bytes", "dtype", "participants", "members")
    axis_title = "collective"
    is_candidate = False
    # A call's time changes with every wait for another rank, whether or not the step does.
    decides = False

    @property
    def collective(self) -> Collective:
        return COLLECTIVES[self.operation]

    def ranks_in(self, world_size: int) -> int:
        return self.participants or world_size

    def required_samples(self, is_reported: bool) -> set[str]:
        return set() if is_reported else {"time_s"}

    @property
    def variant(self) -> str:
        return self.operation

    @property
    def variant_name(self) -> str:
        size = self.size_bytes and f"of {format_bytes(self.size_bytes)}"
        return " ".join(filter(None, (self.operation, size or None)))

    short_name = variant_name

    @property
    def title(self) -> str:
        return joined(f"The job's calls{self.on_link}", self.members and rank_list(self.members))


BENCHMARKS = [
    Benchmark(
        name=PROFILE, scope="collective", help="", panel=PANEL, case=JobCollectiveCase, planner=None
    )
]
