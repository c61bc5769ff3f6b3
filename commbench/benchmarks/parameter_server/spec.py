"""The ps-step command: the servers, and the sweep over the size of the pushed chunks."""

from dataclasses import dataclass

from commbench.benchmarks.steps.spec import STEP_OPTIONS
from commbench.benchmarks.strategies.spec import (
    StrategyCase,
    StrategyPlanner,
    layout_setting,
    strategy_benchmark,
)
from commbench.core.chunks import CHUNKS, powers_of_four
from commbench.core.errors import UsageError
from commbench.core.settings import SWITCH, Setting, integer, list_of
from commbench.core.units import KIB
from commbench.text.numbers import format_bytes
from commbench.text.wording import counted

MAX_CHUNKS = 4096


@dataclass(frozen=True, kw_only=True)
class ServerCase(StrategyCase):
    servers: int = layout_setting(
        list_of(integer()),
        "The last N ranks are servers, and the rest are workers.",
        1,
        label=lambda count: counted(count, "server"),
        always_labeled=True,
    ).field()
    host_sum: bool = layout_setting(
        list_of(SWITCH),
        "The workers of a host sum their gradients, and one of them pushes and pulls.",
        False,
        label="summed within hosts",
    ).field()

    @property
    def nominal_chunk_bytes(self) -> int:
        return self.size_bytes // self.servers if self.chunk_bytes is None else self.chunk_bytes

    def replicas(self, world_size: int) -> int:
        return world_size - self.servers

    def batch_divisor_name(self, world_size: int) -> str:
        return counted(self.replicas(world_size), "worker")

    def state_copies(self, ranks: int) -> float:
        # A worker has the whole model, and a server has a buffer for each worker.
        return max((super().state_copies(1) + self.replicas(ranks)) / self.servers, 2)

    @property
    def variant(self) -> str:
        return super().variant if self.chunk_bytes else "per server"

    @property
    def variant_name(self) -> str:
        return super().variant_name if self.chunk_bytes else "one chunk per server"


class ServerPlanner(StrategyPlanner[ServerCase]):
    traffic_factor = 2

    def check(self) -> None:
        super().check()
        self.world.check_can_send()
        if (servers := max(self.options["servers"])) >= (ranks := self.world.world_size):
            raise UsageError(
                f"--servers {servers} leaves no worker among {counted(ranks, 'rank')}. Each server "
                f"is a rank of its own, so this needs {servers + 1} or more."
            )
        if any(c in (0, "default") or isinstance(c, tuple) for c in self.options["chunks"] or ()):
            raise UsageError(
                "--chunks: ps-step takes sizes above 0, or none for one chunk per server."
            )

    def variants(self, case: ServerCase, batch: int | None) -> list[ServerCase]:
        self.check_one_dtype()
        shard_bytes = case.nominal_chunk_bytes
        chunks = self.options["chunks"] or [*powers_of_four(KIB, shard_bytes / 32)[-1:], "none"]
        sizes = [chunk for chunk in chunks if isinstance(chunk, int)]
        if sizes and case.size_bytes > sizes[0] * MAX_CHUNKS:
            raise UsageError(
                f"--chunks: {format_bytes(sizes[0])} splits {format_bytes(case.size_bytes)} of "
                f"gradients into more than the limit of {MAX_CHUNKS} chunks."
            )
        if sizes and sizes[-1] >= shard_bytes:
            self.notes.append("A chunk as large as a server's shard is the same as --chunks none.")
        whole = ("none" if isinstance(one, int) and one >= shard_bytes else one for one in chunks)
        return list(map(case.chunked, dict.fromkeys(whole)))


_CHUNKS = Setting(
    CHUNKS, "Gradient chunk sizes; none is one chunk per server. Default: one size, and none."
)
BENCHMARKS = [
    strategy_benchmark(
        name="ps-step",
        help="Time a training step in which workers push gradients to parameter servers.",
        case=ServerCase,
        planner=ServerPlanner,
        options=STEP_OPTIONS | {"chunks": _CHUNKS},
    )
]
