"""The barrier command."""

from collections.abc import Iterator
from dataclasses import dataclass

from commbench.benchmarks.collectives.case import CollectiveCase
from commbench.benchmarks.collectives.spec import OPTIONS, PANEL, CollectivePlanner, missing_flags
from commbench.core.benchmark import Benchmark
from commbench.core.collective import Collective

BARRIER = Collective(
    "barrier", "Time a barrier: every rank waits for all.", lambda ranks: 0.0, mpi="Barrier"
)
_DATA_FLAGS = (*OPTIONS, "dtype", "compute", "link", "expect")


@dataclass(frozen=True, kw_only=True)
class BarrierCase(CollectiveCase):
    collective = BARRIER

    def check_stored(self, ranks: int, is_ok: bool) -> None:
        super().check_stored(ranks, is_ok=False)


class BarrierPlanner(CollectivePlanner):
    def size_sweeps(self, template: CollectiveCase) -> Iterator[list[CollectiveCase]]:
        yield [template.sized(0, None, self.world.backend)]


BENCHMARKS = [
    Benchmark(
        name=BARRIER.name,
        help=BARRIER.help,
        panel=PANEL,
        case=BarrierCase,
        planner=BarrierPlanner,
        options=OPTIONS,
        without=missing_flags(BARRIER) | dict.fromkeys(_DATA_FLAGS, "sends no data"),
    )
]
