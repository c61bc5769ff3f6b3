"""The tune command."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

from commbench.benchmarks.ddp.spec import DdpCase, DdpFacts, DdpPlanner
from commbench.benchmarks.steps.spec import PANEL, STEP_OPTIONS
from commbench.core.benchmark import Benchmark
from commbench.core.case import Chunk, Facts
from commbench.core.errors import UsageError, flag_of
from commbench.core.plan import Group
from commbench.core.settings import options_of, stored
from commbench.core.world import World
from commbench.jobs.tune.fsdp.spec import JobFsdpCase
from commbench.jobs.tune.spec import JobCapCase
from commbench.text.numbers import format_bytes
from commbench.text.wording import joined
from commbench.tuning.caps import TUNE_CAPS, TUNE_PICKS

# The other settings that tune tries, unless the user sets them. Compression changes the gradients,
# so it is never recommended.
SEARCHED: dict[str, Any] = {"bucket_view": True, "static_graph": True, "compress": "bf16"}
# The most seconds of sampling per case, and roughly how many steps profiling takes.
TUNE_BUDGET_S, PROFILED_STEPS = 10.0, 20
_SINGLE_VALUED = tuple(
    name for name, one in options_of(DdpCase).items() if one.takes_list and name != "link"
)


@dataclass(frozen=True, kw_only=True)
class TuneFacts(DdpFacts):
    # Two of the measured costs behind the predictions; and all as JSON, on the default's case.
    compute_loss: float | None = stored(since=2)
    transfer_slowdown: float | None = stored(since=2)
    step_costs: str | None = stored(since=2)


@dataclass(frozen=True, kw_only=True)
class TuneCase(DdpCase):
    #: The settings that `tune` varied besides the cap. It is null before format 7, which did not
    #: time the step with communication off.
    searched: tuple[str, ...] | None = stored(since=7)

    facts = TuneFacts
    picks_cases = True
    measures_overlap = False

    @property
    def measures_exposure(self) -> bool:  # type: ignore[override]
        return self.searched is not None

    @property
    def changes(self) -> list[str]:
        """The searched settings in which it differs from the user's own."""
        return [name for name in self.searched or () if getattr(self, name) == SEARCHED[name]]

    @property
    def is_candidate(self) -> bool:
        return "compress" not in self.changes

    def repeating_command(self, command: str) -> str:
        return f"commbench ddp-step --model {self.model} --link {self.link}"

    def with_settings(self, *names: str) -> Self:
        return replace(self, **{name: SEARCHED[name] for name in names})

    def sweep_key(self) -> Self:
        defaults = {name: getattr(DdpCase, name) for name in self.changes}
        return replace(super().sweep_key(), **defaults)

    def transfer_key(self, facts: Facts) -> Hashable:
        return facts.transfer_bytes, *self.changes

    def check_stored(self, ranks: int, is_ok: bool) -> None:
        super().check_stored(ranks, is_ok)
        if set(self.searched or ()) - SEARCHED.keys():
            raise ValueError("tune searched an unknown setting")

    @property
    def variant_name(self) -> str:
        return joined(super().variant_name, *(self.labels[name] for name in self.changes))

    @property
    def most_picks(self) -> int:
        return TUNE_PICKS + len(self.searched or ())

    def dry_run_notes(self, world: World) -> list[str]:
        return [
            *super().dry_run_notes(world),
            f"tune adds up to {self.most_picks} cases of its own on each link, as memory allows; "
            f"each takes another {format_bytes(self.size_bytes)} per rank.",
        ]


class TunePlanner(DdpPlanner):
    def check(self) -> None:
        super().check()
        if self.world.world_size == 1:
            raise UsageError("tune needs 2 ranks or more: a single rank sends nothing.")
        for name in _SINGLE_VALUED:
            if len(self.options[name] or ()) > 1:
                raise UsageError(
                    f"tune finds the cap for one configuration, so {flag_of(name)} takes one "
                    "value. ddp-step sweeps several."
                )

    def variants(self, case: DdpCase, batch: int | None) -> list[DdpCase]:
        # A static graph fails under no_sync, and a user who asks to find unused parameters may
        # know of steps that use other ones.
        can_be_static = not (
            self.profile.static_graph_obstacle or case.accumulate > 1 or case.find_unused
        )
        applies = {"static_graph": can_be_static, "compress": case.dtype == "float32"}
        searched = tuple(n for n in SEARCHED if not self.options[n] and applies.get(n, True))
        return super().variants(replace(cast(TuneCase, case), searched=searched), batch)

    def caps(self, case: DdpCase) -> Sequence[Chunk]:
        return [*self.given_caps, "default"]

    def budget_s(self, cases: Sequence[DdpCase], round_s: float) -> float:
        return min(max(40 * round_s, len(cases)), TUNE_BUDGET_S * len(cases))

    def group(self, cases: Sequence[DdpCase]) -> Group:
        with_picks = super().group([*cases, *[cases[0]] * cast(TuneCase, cases[0]).most_picks])
        expected_s = with_picks.expected_s + PROFILED_STEPS * self.round_s(cases[0])
        return Group(tuple(cases), with_picks.budget_s, expected_s)


_SEARCHED_FLAGS = {
    name: replace(one, default=None, help=f"{one.help} By default, tune tries it.")
    for name, one in options_of(DdpCase).items()
    if name in SEARCHED
}
BENCHMARKS = [
    Benchmark(
        name="tune",
        help="Find the fastest DDP settings of a model, or DDP or FSDP settings of your job.",
        panel=PANEL,
        case=TuneCase,
        planner=TunePlanner,
        other_cases=(JobCapCase, JobFsdpCase),
        options=STEP_OPTIONS | TUNE_CAPS | _SEARCHED_FLAGS,
        without={
            "expect": "reports no bandwidth",
            "launches": "may pick different caps per launch",
        },
        single_valued=_SINGLE_VALUED,
        has_timelines=True,
    )
]
