"""How a job's steps are stored: one case, with a sample for each step of each traced rank."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from commbench.core.benchmark import Benchmark
from commbench.core.case import Case, Facts
from commbench.core.settings import stored
from commbench.core.units import link_bit_s

if TYPE_CHECKING:
    from commbench.core.plan import World
    from commbench.core.results import CaseResult, Run

PROFILE, PANEL = "profile", "Your own job"
# The names of a timeline's spans.
COMPUTE, LOADER, TRANSFER, WAIT = "compute", "data loader", "communication", "waiting"
# Assumed: the relative standard deviation between runs of a job, beyond the scatter of its steps.
CPU_SPREAD, GPU_SPREAD = 0.04, 0.01
# What a set of traces can lack. `summary.py` has a sentence for each.
Gap = Literal[
    "host-events",
    "comm-kernels",
    "steps",
    "shapes",
    "subgroups",
    "rank-numbers",
    "uneven-steps",
    "gradient-shapes",
    "bucket-order",
    "groups",
    "step-marks",
]


@dataclass(frozen=True, kw_only=True)
class JobCase(Case):
    """What was observed in a user's job."""

    def check_stored(self, ranks: int, is_ok: bool) -> None:
        link_bit_s(self.link)
        if self.size_bytes < 0:
            raise ValueError("a size is negative")

    def least_transfer_s(self, world_size: int) -> float:
        return 0.0

    def settling_command(self, run: Run, launches: int) -> str:
        traced = (one.samples["time_s"].shape[1] for one in run.results if one.samples)
        return f"commbench {PROFILE} --steps {max(30, 4 * next(traced, 0))} -- COMMAND"

    @property
    def on_link(self) -> str:
        return f" on the {self.link_name}" if self.emulated else ""


@dataclass(frozen=True, kw_only=True)
class JobStepsFacts(Facts):
    trace_gaps: tuple[Gap, ...] | None = stored(since=8)
    # DDP's buckets, and how many backward passes of a step sent them.
    bucket_bytes: tuple[int, ...] | None = None
    synced_passes: int | None = stored(since=8)
    # A step's time before `profile` started the profiler.
    unprofiled_s: float | None = stored(since=8)


@dataclass(frozen=True, kw_only=True)
class JobStepsCase(JobCase):
    scope: str | None = stored("rank", since=8, compared=True)
    # Set when the result is split up to report on one rank.
    traced_rank: int | None = stored(since=8, compared=True)

    facts = JobStepsFacts
    axis, axis_title = ("traced_rank",), "rank"
    is_candidate = False

    def reported_parts(self, run: Run, result: CaseResult) -> list[CaseResult]:
        """A row's time is the mean, so that its parts add up to it."""
        return [
            replace(
                result,
                case=replace(self, traced_rank=info.rank),
                samples={name: rows[index : index + 1] for name, rows in result.samples.items()},
                timelines=result.timelines[index : index + 1],
                facts=replace(result.facts, reported_s=float(times_s.mean())),
            )
            for index, (info, times_s) in enumerate(
                zip(run.ranks, result.samples["time_s"], strict=True)
            )
        ]

    def step_spread(self, world: World) -> float:
        return CPU_SPREAD if world.on_cpu else GPU_SPREAD

    def required_samples(self, is_reported: bool) -> set[str]:
        return {"time_s"}

    @property
    def variant(self) -> str:
        return str(self.traced_rank)

    @property
    def variant_name(self) -> str:
        return f"rank {self.traced_rank}"

    short_name = variant_name

    @property
    def title(self) -> str:
        return f"The job's step{self.on_link}"


BENCHMARKS = [
    Benchmark(name=PROFILE, scope="rank", help="", panel=PANEL, case=JobStepsCase, planner=None)
]
