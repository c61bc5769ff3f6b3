"""The peak GPU memory of a layout, following Korthikanti et al. 2022."""

from commbench.core.units import GIB
from commbench.prediction.cluster import Cluster
from commbench.prediction.layouts import Layout
from commbench.prediction.options import BF16, FLASH
from commbench.prediction.training import Training

# The rest goes to the CUDA context, the libraries' buffers and fragmentation.
USABLE_SHARE = 0.9
FITS, TIGHT, TOO_LARGE = "fits", "tight", "does not fit"
# Nine in ten published peaks were at most this much higher than predicted. Some runs that did run
# were predicted to need this much more than they had.
UNDERESTIMATE, OVERESTIMATE = 0.1, 0.15
# Bytes per parameter: Adam's 32-bit weights and two states, and the 16-bit weights.
_OPTIMIZER_BYTES, _WEIGHT_BYTES = 12, 2


def fits(size_bytes: float, cluster: Cluster) -> bool:
    return size_bytes <= USABLE_SHARE * cluster.memory_gib * GIB


def memory_verdict(size_bytes: float, cluster: Cluster) -> str:
    if fits(size_bytes * (1 + UNDERESTIMATE), cluster):
        return FITS
    return TIGHT if fits(size_bytes * (1 - OVERESTIMATE), cluster) else TOO_LARGE


def peak_bytes(training: Training, layout: Layout) -> float:
    tensors = state_bytes(training, layout) + activation_bytes(training, layout)
    return training.framework.reserved * tensors


def held_params(training: Training, layout: Layout) -> float:
    """On the first stage. The last has as many, for its output layer."""
    shape = training.shape
    tables = 1 if shape.tie_embeddings or layout.pp > 1 else 2
    split = layout.stage_layers(training) * shape.layer_params + tables * shape.vocab * shape.hidden
    return split / layout.tp + shape.position_rows * shape.hidden


def state_bytes(training: Training, layout: Layout) -> float:
    held, shards = held_params(training, layout), layout.shards
    # FP8 recipes keep 16-bit gradients.
    is_wide = training.framework.accumulates_in_float32 and training.precision == BF16
    by_stage = {1: _OPTIMIZER_BYTES, 2: 4 if is_wide else 2, 3: _WEIGHT_BYTES}
    each = sum(size / (shards if training.zero >= stage else 1) for stage, size in by_stage.items())
    if training.has_fsdp and layout.pp > 1:
        # In a pipeline, FSDP keeps whole weights and gradients until the last microbatch.
        return held * (
            _OPTIMIZER_BYTES / shards + _WEIGHT_BYTES + training.framework.gradient_bytes
        )
    # A layer's gradient before it is scattered, and the weights of this layer and the next.
    gathered = 2 * ((training.zero >= 2) + 2 * (training.zero == 3)) * (shards > 1)
    return each * held + gathered * training.shape.layer_params / layout.tp


def activation_bytes(training: Training, layout: Layout) -> float:
    pp, chunks = layout.pp, layout.interleave
    kept, everything = _layer_bytes(training, layout)
    # The layer that is being recomputed holds all of its activations.
    working = everything - kept
    ahead = [pp, 1] if chunks == 1 else [pp + (pp - 1) / chunks, pp - (pp - 1) / chunks]
    first, last = (
        kept * layout.stage_layers(training) * min(count, layout.microbatches(training))
        for count in ahead
    )
    logits = layout.tokens(training) * training.shape.vocab / layout.tp
    peak = max(first + working, last + max(working, training.framework.logit_bytes * logits))
    if training.has_fsdp and training.sequence_parallel and layout.tp > 1:
        # DTensor keeps a product's gathered input, its unscattered output, and their gradients.
        peak += 4 * 2 * layout.tokens(training) * training.shape.hidden
    return peak


def _layer_bytes(training: Training, layout: Layout) -> tuple[float, float]:
    """What a layer keeps of a microbatch for the backward pass, and what it has in all."""
    shape, framework, tokens = training.shape, training.framework, layout.tokens(training)
    split = tokens / layout.tp
    whole = shape.hidden * (split if training.sequence_parallel else tokens)
    # The inputs and outputs of two norms, and the masks of two dropouts.
    plain = whole * (8 + framework.mask_bytes)
    # The MLP keeps what its activation function reads and what it writes.
    mlp = 2 * shape.up_width if framework.keeps_all else shape.up_width + shape.ffn
    plain += 2 * split * (shape.qkv_width + shape.query_width + mlp)
    if framework.keeps_fp8 and training.precision != BF16:
        # The outputs of both norms and of the activation function are only inputs of products.
        plain -= 2 * whole + split * shape.ffn
    scores = 0 if training.attention == FLASH else 5 * shape.heads * training.seq * split
    kept = {"full": 2 * whole, "selective": plain, "none": plain + scores}[training.recompute]
    if training.recompute == "selective" and framework.recomputes_products:
        # Its input, its attention's output, and the outputs of the products that are not repeated.
        kept = 4 * whole + 2 * split * (2 * shape.query_width + shape.kv_width + shape.ffn)
    return kept, plain + scores
