"""A plan: everything about a run that is decided before any rank starts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from commbench.core.backends import EXTRAS
from commbench.core.case import Case
from commbench.core.errors import check_label, check_range
from commbench.core.models import Adaptation, ModelProfile
from commbench.core.platforms import parse_expectation
from commbench.core.settings import OUTPUT, SAMPLING, Setting, Values, integer, options_of
from commbench.core.units import parse_duration
from commbench.core.world import World

# The fewest samples that have a distribution-free 95% interval.
MIN_ROUNDS = 6


@dataclass(frozen=True)
class Sampling:
    """Counts of rounds. None leaves a count to the timing loop."""

    iters: int | None = Setting(
        integer(most=10**6),
        "Iterations per case. Default: until the time is known within 2%, or a time budget ends.",
        panel=SAMPLING,
    ).field()
    warmup: int | None = Setting(
        integer(0, 10**6), "Warm-up iterations. Default: up to 10, as time allows.", panel=SAMPLING
    ).field()
    timeout_s: float = Setting(
        Values("SECONDS", lambda flag, seconds: check_range(flag, seconds, 1, 10**6), float),
        "Fail after this long without progress.",
        120.0,
        SAMPLING,
        option="timeout",
    ).field()
    launches: int = Setting(
        integer(most=100),
        "Repeat the run this many times on new processes; use 5 for compare.",
        1,
        SAMPLING,
        since=3,
    ).field()
    time_limit_s: float | None = Setting(
        Values("DURATION", parse_duration, str | float),
        "How long the whole run may take, as in 60s or 5m. Default: until the results are clear.",
        panel=SAMPLING,
        option="time",
        since=7,
    ).field()

    @property
    def counts(self) -> tuple[int | None, int | None, int, float | None]:
        """The settings that affect the results."""
        return self.iters, self.warmup, self.launches, self.time_limit_s


LABEL = Setting(Values("TEXT", check_label), "A name for the run.", panel=OUTPUT)
EXPECT = Setting(
    Values("RATE", parse_expectation),
    "Show bus bandwidth as a percentage of this rate, as in 200gbit or 25GB/s, or of a platform's "
    "published figure, as in dgx-h100.",
    panel=OUTPUT,
)
# The flags that all benchmarks inherit.
RUN_OPTIONS = options_of(World) | options_of(Sampling) | {"label": LABEL, "expect": EXPECT}


@dataclass(frozen=True)
class Group:
    """Cases that are interleaved in the same rounds, so that drift affects them equally."""

    cases: tuple[Case, ...]
    budget_s: float
    # A rough estimate, for the progress bar and the limit on a run's length.
    expected_s: float

    def only(self, cases: Sequence[Case]) -> Group:
        share = len(cases) / len(self.cases)
        return Group(tuple(cases), share * self.budget_s, share * self.expected_s)


@dataclass(frozen=True)
class Inspection:
    """Asks one process to build a model and take a step, because a plan needs its size."""

    world: World
    sampling: Sampling
    name: str
    batch: int | None
    seq: int | None
    precision: str
    adaptation: Adaptation = Adaptation()
    # How many ranks will each have a batch of their own.
    ranks: int = 1
    # If not, a model that can be built without its weights takes no step.
    needs_step: bool = True


@dataclass(frozen=True)
class Plan:
    world: World
    sampling: Sampling
    groups: tuple[Group, ...]
    label: str | None
    command: str
    notes: tuple[str, ...]
    model: ModelProfile | None = None
    # Variables that a suite sets in the ranks.
    env: dict[str, str] = field(default_factory=dict)
    expect_bit_s: int | None = None
    expect_platform: str | None = None
    suite: str | None = None
    # Shared by the runs of one pass through a suite, resumed or not.
    suite_id: str | None = None
    # Whether its cases have failed before.
    is_retry: bool = False
    # This launch's part of --time.
    time_left_s: float | None = None
    # Why the ranks cannot have a private network, if some case needs one.
    link_obstacle: str | None = None

    @property
    def cases(self) -> list[Case]:
        return [case for group in self.groups for case in group.cases]

    @property
    def expected_s(self) -> float:
        return sum(group.expected_s for group in self.groups)

    @property
    def benchmark(self) -> str:
        return self.groups[0].cases[0].benchmark

    @property
    def probes_links(self) -> bool:
        """Whether the ranks test their links before they join. MPI and JAX connect all ranks."""
        can_survive = self.cases[0].survives_broken_links and self.world.backend not in EXTRAS
        return can_survive and self.world.launcher is not None

    def need_private_network(self, cases: Sequence[Case]) -> bool:
        """Only there can a rank's connections share one emulated link."""
        return any(one.emulated and not one.has_one_peer(self.world.world_size) for one in cases)

    @property
    def has_private_network(self) -> bool:
        return self.need_private_network(self.cases) and not self.link_obstacle

    def link_problem(self, cases: Sequence[Case]) -> str | None:
        if not (self.link_obstacle and self.need_private_network(cases)):
            return None
        return (
            "a rank exchanges data with several others at once, and its connections cannot share "
            f"one emulated link: {self.link_obstacle}"
        )

    def memory_bytes(self, cases: Sequence[Case]) -> int:
        return cases[0].memory_bytes(cases, self.world, self.model)
