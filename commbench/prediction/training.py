"""A training job apart from its layout, and the defaults that its flags bring."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from commbench.core.errors import UsageError, flag_of
from commbench.prediction.cluster import Cluster
from commbench.prediction.frameworks import (
    FRAMEWORKS,
    LLM_FOUNDRY,
    MEGATRON,
    MEGATRON_2021,
    NEMO,
    TORCHTITAN,
    Framework,
)
from commbench.prediction.options import BF16, FLASH, MXFP8, PLAIN, RECOMPUTES
from commbench.prediction.shapes import FAMILY_OF_MLP, GELU, SWIGLU, Model, Shape

_NEEDED = ("layers", "hidden", "heads", "gpus", "global_batch")
_GPT_SEQ, _GPT_VOCAB, _LONGEST_DEFAULT_SEQ = 2048, 51200, 8192


@dataclass(frozen=True)
class Training:
    shape: Shape
    global_batch: int
    seq: int
    recompute: str
    sequence_parallel: bool
    zero: int
    attention: str
    precision: str
    tp_overlap: bool
    framework: Framework

    @property
    def tokens(self) -> int:
        return self.global_batch * self.seq

    @property
    def has_fsdp(self) -> bool:
        return self.framework.overlaps_gradients and self.zero >= 2

    @property
    def recomputed_shares(self) -> tuple[float, float]:
        """Of a layer's forward pass: of its attention, and of the rest."""
        if self.recompute == "selective":
            return (0.0, 0.5) if self.framework.recomputes_products else (1.0, 0.0)
        return (1.0, 1.0) if self.recompute == "full" else (0.0, 0.0)

    @property
    def masked_share(self) -> float:
        """The part of the model's operations that a causal mask lets attention skip."""
        shape = self.shape
        return 6.0 * self.tokens * shape.layers * self.seq * shape.query_width / self.flop(False)

    def flop(self, recomputed: bool = True) -> float:
        """Of one step's matrix products. As in the papers, a causal mask saves none."""
        shape = self.shape
        parts = 4.0 * self.seq * shape.query_width, 2.0 * shape.layer_weights
        passes = (3 + share * recomputed for share in self.recomputed_shares)
        layer = sum(part * count for part, count in zip(parts, passes, strict=True))
        return self.tokens * (shape.layers * layer + 6.0 * shape.hidden * shape.vocab)


def trainings_of(given: Mapping[str, Any], model: Model | None, cluster: Cluster) -> list[Training]:
    """One for each sharding and recomputation that is to be searched."""
    options = {key: value for key, value in given.items() if value is not None}
    options = (model.options if model else {}) | options
    if missing := [flag_of(name) for name in _NEEDED if name not in options]:
        either = ", or --model for the shape" if set(missing) - {"--gpus", "--global-batch"} else ""
        raise UsageError(
            f"predict needs {', '.join(missing)}{either}. With --from and nothing else, it shows "
            "the fitted costs of collectives."
        )
    precision, chosen = options["precision"], FRAMEWORKS.get(options.get("framework", ""))
    if precision != BF16 and cluster.speedup(precision) == 1:
        kind, name, key = (
            ("MXFP8", "b200", "mxfp8") if precision == MXFP8 else ("FP8", "h100", "fp8")
        )
        raise UsageError(
            f"--precision {precision}: the GPUs of {cluster.name} have no {kind}. Use --cluster "
            f'{name}, or a cluster file with {key}_speedup or base = "{name}".'
        )
    has_cp = max(options.get("cp", [1])) > 1
    asks_for_flash = model or options.get("attention") == FLASH or precision != BF16 or has_cp
    # Today's frameworks have the same defaults.
    usual = chosen or (NEMO if asks_for_flash else MEGATRON_2021)
    attention = options.get("attention", FLASH if usual.has_flash else PLAIN)
    if has_cp and attention == PLAIN:
        raise UsageError("--cp needs --attention flash.")
    longest = min(model.positions or _GPT_SEQ, _LONGEST_DEFAULT_SEQ) if model else _GPT_SEQ
    seq = options.get("seq", longest)
    shape = _shape(options, model, seq)
    # The papers' formula leaves it out.
    shape = replace(shape, has_final_norm=usual.has_flash or shape.mlp == SWIGLU)
    zeros, recomputes = [usual.zero], [usual.recompute]
    if model:
        zeros, recomputes = [1, 2, 3], list(RECOMPUTES)
    zeros = options.get("zero", [3] if "shard_size" in options else zeros)
    if "shard_size" in options and not (usual.overlaps_gradients and min(zeros) >= 2):
        raise UsageError("--shard-size needs --zero 2 or 3, and --model or --attention flash.")
    found = []
    for zero, recompute in product(zeros, options.get("recompute", recomputes)):
        framework = chosen or (_nearest(zero, shape, cluster) if usual.has_flash else usual)
        is_split = options.get("sequence_parallel", bool(model) or framework.overlaps_tp)
        overlaps = options.get("tp_overlap", framework.overlaps_tp and is_split)
        if overlaps and not is_split:
            raise UsageError("--tp-overlap needs --sequence-parallel.")
        settings = recompute, is_split, zero, attention, precision, overlaps, framework
        found.append(Training(shape, options["global_batch"], seq, *settings))
    return found


def _nearest(zero: int, shape: Shape, cluster: Cluster) -> Framework:
    """The framework whose published runs are most like this one."""
    if zero >= 2:
        return TORCHTITAN if shape.mlp == SWIGLU else LLM_FOUNDRY
    return NEMO if cluster.fp8_speedup > 1 else MEGATRON


def _shape(options: Mapping[str, Any], model: Model | None, seq: int) -> Shape:
    hidden, heads = options["hidden"], options["heads"]
    mlp = options.get("mlp", model.family.mlp if model else GELU)
    family = model.family if model else FAMILY_OF_MLP[mlp]
    if mlp == SWIGLU and "ffn" not in options:
        raise UsageError("--mlp swiglu needs --ffn, the width of each of its three matrices.")
    return Shape(
        options["layers"],
        hidden,
        heads,
        options.get("kv_heads", heads),
        options.get("head_dim", hidden / heads),
        options.get("ffn", 4 * hidden),
        mlp,
        options.get("vocab", _GPT_VOCAB),
        options.get("tie_embeddings", family.is_tied),
        family,
        ((model and model.positions) or seq) if family.has_position_table else 0,
    )
