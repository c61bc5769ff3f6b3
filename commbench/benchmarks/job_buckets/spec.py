"""How a bucket cap of a user's DDP job is stored, with its predicted or measured step time."""

from collections.abc import Sequence
from dataclasses import dataclass

from commbench.benchmarks.ddp.spec import BucketCase
from commbench.benchmarks.job_steps.spec import PANEL, PROFILE, JobCase
from commbench.core.benchmark import Benchmark
from commbench.core.case import Facts
from commbench.core.settings import stored
from commbench.text.numbers import format_bytes

TUNE, TIMED_SCOPE = "tune", "job"


@dataclass(frozen=True, kw_only=True)
class JobCapFacts(Facts):
    bucket_bytes: tuple[int, ...] | None = None
    predicted_overlap: float | None = stored(since=8)
    # What limits a measured gain, or the trust in it.
    caveats: tuple[str, ...] | None = stored(since=8)

    @property
    def transfer_bytes(self) -> Sequence[int]:
        return self.bucket_bytes or ()


@dataclass(frozen=True, kw_only=True)
class JobCapCase(JobCase, BucketCase):
    scope: str | None = stored("bucket", since=8, compared=True)
    # Whether it is the script's own setting.
    in_use: bool = stored(False, since=8)

    facts = JobCapFacts
    axis = (*BucketCase.axis, "in_use")

    @property
    def is_baseline(self) -> bool:
        return self.in_use

    @property
    def short_name(self) -> str:
        return self.variant_name

    @property
    def title(self) -> str:
        return f"The job's step{self.on_link}, {format_bytes(self.size_bytes)} of gradients"


BENCHMARKS = [
    Benchmark(name=name, scope=scope, help="", panel=PANEL, case=JobCapCase, planner=None)
    for name, scope in ((PROFILE, "bucket"), (TUNE, TIMED_SCOPE))
]
