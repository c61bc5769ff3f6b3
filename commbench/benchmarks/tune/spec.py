"""The tune command."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from commbench.benchmarks.ddp.spec import BUCKET_CAP_MB, CAPS, DdpCase, DdpFacts, DdpPlanner
from commbench.benchmarks.steps.spec import PANEL, STEP_OPTIONS
from commbench.core.benchmark import Benchmark
from commbench.core.case import Chunk
from commbench.core.errors import UsageError, flag_of
from commbench.core.plan import Group
from commbench.core.settings import options_of, stored
from commbench.core.units import format_bytes

# How many of the simulation's picks are timed in addition to the default.
TUNE_PICKS = 3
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
    facts = TuneFacts
    picks_cases = True
    measures_exposure = False

    @property
    def dry_run_notes(self) -> list[str]:
        return [
            f"tune adds up to {TUNE_PICKS} caps of its own on each link, as memory allows; each "
            f"takes another {format_bytes(self.size_bytes)} per rank."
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

    def caps(self, case: DdpCase) -> Sequence[Chunk]:
        return [*self.given_caps, "default"]

    def budget_s(self, cases: Sequence[DdpCase], round_s: float) -> float:
        return min(max(40 * round_s, len(cases)), TUNE_BUDGET_S * len(cases))

    def group(self, cases: Sequence[DdpCase]) -> Group:
        with_picks = super().group([*cases, *[cases[0]] * TUNE_PICKS])
        expected_s = with_picks.expected_s + PROFILED_STEPS * self.round_s(cases[0])
        return Group(tuple(cases), with_picks.budget_s, expected_s)


_CAPS = replace(CAPS, help="Bucket caps to time in addition to tune's own picks, as in 5M,100M.")
BENCHMARKS = [
    Benchmark(
        name="tune",
        help="Find the bucket size for your model: simulate all sizes, then time the best few.",
        panel=PANEL,
        case=TuneCase,
        planner=TunePlanner,
        options=STEP_OPTIONS | {"chunks": _CAPS, "bucket_cap_mb": BUCKET_CAP_MB},
        without={
            "expect": "reports no bandwidth",
            "launches": "may pick different caps per launch",
        },
        single_valued=_SINGLE_VALUED,
        has_timelines=True,
    )
]
