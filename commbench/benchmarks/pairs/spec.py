"""The pairs command, and which ranks are paired in which round."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from commbench.benchmarks.collectives.case import BACK_TO_BACK, CollectiveCase
from commbench.benchmarks.collectives.spec import (
    OPTIONS,
    PANEL,
    SIZES,
    CollectivePlanner,
    missing_flags,
)
from commbench.core.benchmark import Benchmark
from commbench.core.collectives import COLLECTIVES
from commbench.core.errors import UsageError
from commbench.core.grouping import ranks_by
from commbench.core.settings import Setting, empty_or, one_of, stored
from commbench.core.units import MIB
from commbench.core.variables import OWN_NIC_ONLY, env_name

HOSTS, RANKS = "hosts", "ranks"
# Up to this size, a time counts as latency.
LATENCY_BYTES = 4096
_FIXED_FLAGS = ("chunks", "dtype", "groups", "mode", "overlap", "compute")


@dataclass(frozen=True, kw_only=True)
class PairCase(CollectiveCase):
    between: str = Setting(
        empty_or(one_of((HOSTS, RANKS))),
        "hosts (the first rank of each) or ranks. Default: hosts, if there are several.",
        since=5,
        across_benchmarks=True,
    ).field(RANKS)
    #: The round in which the pair was timed.
    pair_round: int = stored(0, since=5, compared=True, across_benchmarks=True)

    collective = COLLECTIVES["sendrecv"]
    is_grouped = True
    groups_name = None
    survives_broken_links = True

    def rank_groups(self, hosts: Sequence[str]) -> list[list[int]]:
        return round_pairs(self.between, self.pair_round, hosts)

    def check_stored(self, ranks: int, is_ok: bool) -> None:
        super().check_stored(ranks, is_ok)
        if self.between not in (HOSTS, RANKS) or ranks < 2:
            raise ValueError("the pairs do not match the ranks")

    @property
    def subject(self) -> str:
        return f"{super().subject}, round {self.pair_round + 1}"


class PairPlanner(CollectivePlanner):
    def prepare(self) -> None:
        options, has_hosts = self.options, len(set(self.hosts)) > 1
        options["between"] = options["between"] or (HOSTS if has_hosts else RANKS)
        if options["between"] == HOSTS and not has_hosts:
            raise UsageError("--between hosts: all ranks are on one host. Use --between ranks.")
        options["sizes"] = options["sizes"] or [8, (16 if self.world.on_cpu else 256) * MIB]
        options["chunks"] = ["none"]
        if options["between"] == RANKS and has_hosts and self.world.backend == "nccl":
            self.env = OWN_NIC_ONLY
            self.notes.append(
                "NCCL can send through another GPU's network card, which would blame the wrong "
                f"rank for a slow card. So {env_name(self.env)} applies, unless you have set it."
            )

    def sweeps(self, link: str) -> Iterator[Sequence[CollectiveCase]]:
        for number in range(round_count(self.options["between"], self.hosts)):
            template = self.template(link, dtype="float32", group_size=2, pair_round=number)
            self.check_supported(template)
            for (case,) in self.size_sweeps(template):
                # After a barrier, the time of one small message would be the barrier's skew.
                mode = BACK_TO_BACK if case.size_bytes <= LATENCY_BYTES else case.mode
                sizes = case.size_bytes, case.requested_bytes
                yield [replace(case, mode=mode).sized(*sizes, self.world.backend)]


def round_count(between: str, hosts: Sequence[str]) -> int:
    count = len(_endpoints(between, hosts))
    return count - 1 + count % 2


def round_pairs(between: str, number: int, hosts: Sequence[str]) -> list[list[int]]:
    """Round-robin: no rank is in two pairs of a round, and every two are paired once."""
    ranks, rounds = _endpoints(between, hosts), round_count(between, hosts)
    steps = range(1, (rounds + 1) // 2)
    indices = [((number + step) % rounds, (number - step) % rounds) for step in steps]
    # With an odd count, one rank is idle in each round.
    if rounds < len(ranks):
        indices.append((number % rounds, rounds))
    return sorted(sorted((ranks[a], ranks[b])) for a, b in indices)


def _endpoints(between: str, hosts: Sequence[str]) -> Sequence[int]:
    if between == RANKS:
        return range(len(hosts))
    return [ranks[0] for ranks in ranks_by(hosts).values()]


_SIZES = Setting(SIZES, "One for latency, one for bandwidth. Default: 8,16M; on GPUs 8,256M.")
BENCHMARKS = [
    Benchmark(
        name="pairs",
        help="Time latency and bandwidth between every two hosts, or ranks, to find a bad link.",
        panel=PANEL,
        case=PairCase,
        planner=PairPlanner,
        options=OPTIONS | {"sizes": _SIZES},
        without=missing_flags(COLLECTIVES["sendrecv"])
        | dict.fromkeys(_FIXED_FLAGS, "times whole messages between two ranks"),
    )
]
