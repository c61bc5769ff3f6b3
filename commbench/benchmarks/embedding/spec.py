"""The embedding-step command: the recommender's shape, and the sweep over shardings."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

from commbench.benchmarks.strategies.spec import (
    StrategyCase,
    StrategyPlanner,
    layout_setting,
    strategy_benchmark,
)
from commbench.core.device import rough_speeds
from commbench.core.errors import UsageError
from commbench.core.models import ModelProfile
from commbench.core.settings import SWITCH, Setting, integer, list_of, one_of
from commbench.core.units import NATIVE
from commbench.text.numbers import format_bytes
from commbench.text.wording import counted

SHARDINGS = ("table", "row")
# As many as the Criteo click logs have categorical and dense features.
DEFAULT_TABLES, DENSE_FEATURES = 26, 13

_shape_setting = partial(Setting, since=4, always_labeled=True)


@dataclass(frozen=True)
class Recommender:
    """After DLRM (Naumov et al. 2019): tables, two dense networks, and their dot products."""

    tables: int
    rows: int
    dim: int

    @property
    def bottom_widths(self) -> tuple[int, ...]:
        return DENSE_FEATURES, 512, 256, self.dim

    @property
    def top_widths(self) -> tuple[int, ...]:
        return self.dim + self.tables * (self.tables + 1) // 2, 512, 256, 1

    @property
    def dense_params(self) -> int:
        networks = (self.bottom_widths, self.top_widths)
        return sum((a + 1) * b for widths in networks for a, b in pairwise(widths))

    @property
    def params(self) -> int:
        return self.dense_params + self.tables * self.rows * self.dim


@dataclass(frozen=True, kw_only=True)
class EmbeddingCase(StrategyCase):
    tables: int = _shape_setting(
        integer(),
        f"Number of embedding tables. Default: {DEFAULT_TABLES}, or one per rank if that is more.",
        label="{} tables",
    ).field(DEFAULT_TABLES)
    rows: int = _shape_setting(
        integer(most=10**10), "Rows per table.", 20_000, label="{} rows"
    ).field()
    dim: int = _shape_setting(
        integer(most=10**5), "Embedding dimension.", 64, label="dim {}"
    ).field()
    lookups: int = _shape_setting(
        integer(), "Rows summed per sample and table.", 2, label=lambda n: counted(n, "lookup")
    ).field()
    sharding: str = layout_setting(
        list_of(one_of(SHARDINGS, metavar="NAMES")),
        "table (all-to-all), or row (reduce-scatter and all-gather).",
        ",".join(SHARDINGS),
    ).field(SHARDINGS[0])
    forward_only: bool = layout_setting(
        list_of(SWITCH), "Inference: no backward pass.", False, label="forward only"
    ).field()

    axis = ("sharding",)
    axis_title = "sharding"
    user_code = None

    @property
    def shape(self) -> Recommender:
        return Recommender(self.tables, self.rows, self.dim)

    @property
    def size_name(self) -> str:
        return f"{format_bytes(self.size_bytes)} of weights"

    @property
    def variant(self) -> str:
        return self.sharding

    @property
    def variant_name(self) -> str:
        return f"sharding by {self.sharding}"


class EmbeddingPlanner(StrategyPlanner[EmbeddingCase]):
    def check(self) -> None:
        super().check()
        options, ranks = self.options, self.world.world_size
        options["tables"] = options["tables"] or max(DEFAULT_TABLES, ranks)
        for sharding in options["sharding"]:
            if (count := options[f"{sharding}s"]) < ranks:
                raise UsageError(
                    f"--sharding {sharding} needs a {sharding} for each of {ranks} ranks, and "
                    f"--{sharding}s is {count}."
                )

    def known_profile(self) -> ModelProfile:
        case = self.template(NATIVE)
        # With sharding by row, each rank pools the samples of all ranks.
        copies = 6 + 2 * case.lookups + 3 * self.world.world_size
        return ModelProfile(
            weight_bytes=4 * case.shape.params,
            gradient_bytes=4 * case.shape.params,
            dtype="float32",
            batch=1024 if self.world.on_cpu else 8192,
            seq=None,
            activation_bytes=4 * case.tables * (3 * case.tables + case.dim * copies),
            sample_s=12 * case.shape.dense_params / rough_speeds(self.world.device)[1],
        )

    def variants(self, case: EmbeddingCase, batch: int | None) -> list[EmbeddingCase]:
        return [replace(case, model="dlrm", sharding=one) for one in self.options["sharding"]]


BENCHMARKS = [
    strategy_benchmark(
        name="embedding-step",
        help="Time a recommender's training step with its embedding tables sharded over the ranks.",
        case=EmbeddingCase,
        planner=EmbeddingPlanner,
        without={"expect": "reports no bandwidth", "optimizer": "trains with plain SGD"}
        | dict.fromkeys(("model", "seq", "param_dtype", "lora"), "has its own recommender"),
    )
]
