"""The flags of `predict`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from commbench.benchmarks.strategies.spec import RECOMPUTE_ALIASES
from commbench.core.errors import UsageError
from commbench.core.settings import LIST, SWITCH, Setting, Values, integer, list_of, one_of
from commbench.core.units import parse_rank_counts, parse_rate
from commbench.prediction.frameworks import FRAMEWORKS

MAX_GPUS = 2**20
RECOMPUTES = ("full", "selective", "none")
PLAIN, FLASH = "plain", "flash"
BF16, FP8, ROWWISE, MXFP8 = PRECISIONS = ("bf16", "fp8", "fp8-rowwise", "mxfp8")
# The default cluster, whose constants a file inherits.
DEFAULT_CLUSTER = "a100"

_model = partial(Setting, panel="The model")
_training = partial(Setting, panel="The training")
_cluster = partial(Setting, panel="The cluster")
_layout = partial(Setting, panel="The layout (what you leave out is searched)")
_COUNTS = Values("N", parse_rank_counts, LIST)


def _parse_tokens(flag: str, given: str | float) -> float:
    found = re.fullmatch(
        r"([0-9]{1,18}(?:\.[0-9]*)?(?:e\+?[0-9]{1,2})?)\s*([kmbgt]?)", str(given).lower()
    )
    if not (found and float(found[1])):
        raise UsageError(f"{flag}: {given!r} is not a number of tokens, as in 300B or 15T.")
    return float(found[1]) * {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}[found[2]]


def _searchable(values: Values, choices: Sequence[object]) -> Values:
    """Takes a list, or auto for all choices."""
    listed = list_of(values)
    return replace(
        listed,
        parse=lambda flag, given: list(choices) if given == "auto" else listed.parse(flag, given),
    )


def _among(names: Sequence[str], aliases: Mapping[str, str] | None = None) -> Values:
    return one_of(names, aliases, f"[{'|'.join(names)}]")


_SIZE = integer(most=10**7)
_RECOMPUTE = replace(_among(RECOMPUTES, RECOMPUTE_ALIASES), is_switch=True)

# An option with no default here gets one from the model or the framework.
OPTIONS = {
    "model": _model(
        Values("NAME", type=str | Path),
        "A name such as llama3-8b, llama3-70b or qwen3-32b; hf:NAME; or a config.json. The flags "
        "below give a shape without it, or change its own.",
    ),
    "layers": _model(integer(), "Number of transformer layers."),
    "hidden": _model(_SIZE, "Hidden size."),
    "heads": _model(integer(), "Number of attention heads."),
    "kv_heads": _model(integer(), "Number of key-value heads. Default: --heads."),
    "head_dim": _model(integer(), "Size of a head. Default: --hidden / --heads."),
    "ffn": _model(_SIZE, "Width of each feed-forward matrix. Default: 4 times --hidden."),
    "mlp": _model(_among(("gelu", "swiglu")), "gelu as in GPT, the default; swiglu as in Llama."),
    "vocab": _model(_SIZE, "Vocabulary size. Default: 51200."),
    "tie_embeddings": _model(
        SWITCH, "The output layer shares the embeddings. Default: on with --mlp gelu."
    ),
    "seq": _training(_SIZE, "Sequence length. Default: 2048, or the model's up to 8192."),
    "global_batch": _training(_SIZE, "Sequences per step, over all GPUs."),
    "tokens": _training(
        Values("N", _parse_tokens, str | float),
        "Tokens to train on, as in 15T, for the days and GPU-hours.",
    ),
    "attention": _training(
        _among((PLAIN, FLASH)),
        "flash, the default with --model, or plain, which predicts Megatron-LM of 2021.",
    ),
    "precision": _training(
        _among(PRECISIONS), "Matmul precision. FP8 implies --attention flash.", BF16
    ),
    "framework": _training(
        one_of(FRAMEWORKS),
        f"{', '.join(FRAMEWORKS)}. Default: the one whose published runs are most like this job, "
        f"with a range that spans all.",
    ),
    "measured": _training(
        Values("RUN", type=str | Path),
        "Correct the prediction by a run of yours: its step time or its result of profile or "
        "import, "
        'and then its flags, as in "4.2s --gpus 8 --global-batch 16 --tp 2".',
    ),
    "gpus": _cluster(_COUNTS, "Number of GPUs, or a range such as 256..4096 for a scaling curve."),
    "cluster": _cluster(
        Values("NAME", type=str | Path),
        "a100, h100, h200, b200, gb200, gb300 or a TOML file. Default: a100, or that of "
        "--measured.",
    ),
    "inter_node": _cluster(
        Values("RATE", parse_rate), "Network bandwidth per node, as in 800gbit."
    ),
    "tp": _layout(integer(most=MAX_GPUS), "Tensor-parallel size."),
    "pp": _layout(integer(most=MAX_GPUS), "Pipeline-parallel size."),
    "microbatch_size": _layout(integer(most=MAX_GPUS), "Sequences per microbatch."),
    "cp": _layout(_COUNTS, "Context-parallel size, or a list to search. Without --model: 1."),
    "interleave": _layout(_COUNTS, "Pipeline stages per GPU, or a list. Without --model: 1."),
    "recompute": _layout(
        _searchable(_RECOMPUTE, RECOMPUTES),
        "Activation recomputation, a list, or auto. Without --model: full, or none with flash.",
    ),
    "zero": _layout(
        _searchable(integer(0, 3, "0..3"), range(4)),
        "ZeRO stage, a list, or auto: 1 shards the optimizer, 2 also gradients, 3 also weights, "
        "as FSDP does. Without --model: 0, or 1 with flash.",
    ),
    "shard_size": _layout(integer(most=MAX_GPUS), "Hybrid sharding: GPUs that share one copy."),
    "sequence_parallel": _layout(
        SWITCH, "Shard the norms along the sequence. Default: on with --model or nemo."
    ),
    "tp_overlap": _layout(
        SWITCH, "Overlap tensor-parallel communication with matmuls. Default: on with nemo."
    ),
}
