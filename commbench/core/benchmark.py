"""What a benchmark declares: its command, its kind of case, and how it plans its sweeps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, TypeVar, cast

from commbench.core.case import Case
from commbench.core.device import rough_speeds
from commbench.core.models import ModelProfile
from commbench.core.plan import MIN_ROUNDS, RUN_OPTIONS, Group, Inspection, Sampling
from commbench.core.platforms import Platform
from commbench.core.settings import Setting, Settings, options_of
from commbench.core.world import World

OwnCase = TypeVar("OwnCase", bound=Case)


@dataclass(frozen=True, kw_only=True, eq=False)
class Benchmark:
    name: str
    help: str
    # Its section in --help.
    panel: str
    case: type[Case]
    planner: type[Planner[Any]]
    # Further types of case that its command stores, each with a `scope` of its own.
    other_cases: tuple[type[Case], ...] = ()
    # Flags beyond the fields of its case, or in place of a field's own.
    options: Settings = field(default_factory=dict)
    # Inherited flags that it does not take, each with the reason.
    without: Mapping[str, str] = field(default_factory=dict)
    # Flags that take a list in other benchmarks, and one value here.
    single_valued: tuple[str, ...] = ()
    # The option that the command line takes without a flag.
    argument: str | None = None
    aliases: tuple[str, ...] = ()
    # Whether it records timelines, and so takes --trace.
    has_timelines: bool = False
    # Published results that its own can be judged by.
    platforms: Sequence[Platform] = ()

    @cached_property
    def settings(self) -> dict[str, Setting]:
        return {**self.options, **options_of(self.case), **self.options, **RUN_OPTIONS}

    @cached_property
    def flags(self) -> dict[str, Setting]:
        return {name: one for name, one in self.settings.items() if name not in self.without}


@dataclass
class Planner(ABC, Generic[OwnCase]):
    """Turns one request into sweeps: lists of cases that are timed in the same rounds."""

    benchmark: Benchmark
    # Parsed, with a value for each of the benchmark's settings.
    options: dict[str, Any]
    world: World
    sampling: Sampling
    # Each rank's host.
    hosts: Sequence[str]
    # Whether the ranks leave no core free.
    cores_full: bool
    # Whether they run on GPUs that compute in bfloat16.
    has_bfloat16: bool
    # Builds a model of unknown shape. That is slow, so check the options first.
    inspect: Callable[[Inspection], ModelProfile]
    notes: list[str]
    links: Sequence[str] = ()
    model: ModelProfile | None = None
    # Of PLANNED_VARIABLES, those to set in the ranks unless the user has.
    env: Mapping[str, str] = field(default_factory=dict)

    @property
    def emulates_link(self) -> bool:
        """Whether to add an emulated link by default, because loopback shows no overlap."""
        return False

    @abstractmethod
    def prepare(self) -> None:
        """Checks the options against each other. Called once, before `sweeps`."""

    @abstractmethod
    def sweeps(self, link: str) -> Iterable[Sequence[OwnCase]]: ...

    @abstractmethod
    def round_s(self, case: OwnCase) -> float:
        """A rough estimate of the case's time per round."""

    @abstractmethod
    def budget_s(self, cases: Sequence[OwnCase], round_s: float) -> float:
        """How long to sample a sweep that does not reach the wanted precision sooner."""

    def template(self, link: str, **settings: Any) -> OwnCase:
        """A case with `settings`, and with the values of its flags that take a single one."""
        flags, kind = self.benchmark.flags, self.benchmark.case
        single = (name for name in options_of(kind) if name in flags and not flags[name].takes_list)
        given = {name: self.options[name] for name in single if self.options[name] is not None}
        return cast(OwnCase, kind(benchmark=self.benchmark.name, link=link, **given | settings))

    def least_sample_s(self, case: OwnCase) -> float:
        return case.least_transfer_s(self.world.world_size)

    def transfer_s(self, case: OwnCase, chunks: float = 1) -> float:
        """A rough estimate."""
        native_s = case.size_bytes / rough_speeds(self.world.device)[0] + chunks * 2e-4
        return max(native_s, case.wire_s(self.world.world_size))

    def group(self, cases: Sequence[OwnCase]) -> Group:
        round_s = sum(map(self.round_s, cases))
        budget_s, iters = self.budget_s(cases, round_s), self.sampling.iters
        sampling_s = max(MIN_ROUNDS * round_s, budget_s) if iters is None else iters * round_s
        warmup_s = (2 + (self.sampling.warmup or 0)) * round_s
        return Group(tuple(cases), budget_s, sampling_s + warmup_s)
