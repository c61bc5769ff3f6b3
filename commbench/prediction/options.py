"""The flags of `predict`."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from commbench.benchmarks.strategies.spec import RECOMPUTE_ALIASES
from commbench.core.settings import LIST, SWITCH, Setting, Values, integer, one_of
from commbench.core.units import parse_rank_counts, parse_rate

MAX_GPUS = 2**20
RECOMPUTES = ("full", "selective", "none")
# The cluster whose predictions have been compared with real runs.
VALIDATED = "a100"

_model = partial(Setting, panel="The model")
_cluster = partial(Setting, panel="The cluster")
_layout = partial(Setting, panel="The layout (whatever is left out is searched)")
_COUNTS = Values("N", parse_rank_counts, LIST)
_RECOMPUTE = one_of(RECOMPUTES, RECOMPUTE_ALIASES, f"[{'|'.join(RECOMPUTES)}]")

OPTIONS = {
    "layers": _model(integer(), "Number of transformer layers."),
    "hidden": _model(integer(most=10**7), "Hidden size."),
    "heads": _model(integer(), "Number of attention heads."),
    "seq": _model(integer(most=10**7), "Sequence length.", 2048),
    "vocab": _model(integer(most=10**7), "Vocabulary size.", 51200),
    "global_batch": _model(integer(most=10**7), "Batch size over all GPUs."),
    "gpus": _cluster(_COUNTS, "Number of GPUs, or a range such as 256..4096 for a scaling curve."),
    "cluster": _cluster(Values("NAME", type=str | Path), "a100, h100 or a TOML file.", VALIDATED),
    "inter_node": _cluster(
        Values("RATE", parse_rate), "Network bandwidth per node, as in 800gbit."
    ),
    "tp": _layout(integer(most=MAX_GPUS), "Tensor-parallel size."),
    "pp": _layout(integer(most=MAX_GPUS), "Pipeline-parallel size."),
    "microbatch_size": _layout(integer(most=MAX_GPUS), "Samples per microbatch."),
    "interleave": _layout(_COUNTS, "Pipeline stages per GPU, or a list to search.", 1),
    "recompute": _layout(replace(_RECOMPUTE, is_switch=True), "Activation recomputation.", "full"),
    "sequence_parallel": _layout(SWITCH, "Shard the norms along the sequence.", False),
    "zero": _layout(
        integer(0, 3, "0..3"),
        "ZeRO stage: 1 shards the optimizer, 2 also gradients, 3 also weights.",
        0,
    ),
}
