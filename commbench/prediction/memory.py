"""The peak GPU memory of a layout, following Korthikanti et al. 2022."""

from commbench.prediction.layouts import Layout
from commbench.prediction.options import FLASH
from commbench.prediction.training import Training

# The rest goes to the CUDA context, the libraries' buffers and fragmentation.
USABLE_SHARE = 0.9
# Bytes per parameter, by the ZeRO stage that shards them: Adam's 32-bit weights and two states,
# 16-bit gradients, 16-bit weights.
_STATE_BYTES = {1: 12, 2: 2, 3: 2}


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
    each = sum(
        size / (shards if training.zero >= stage else 1) for stage, size in _STATE_BYTES.items()
    )
    if training.has_fsdp and layout.pp > 1:
        # In a pipeline, FSDP keeps whole weights and gradients until the last microbatch.
        return held * (_STATE_BYTES[1] / shards + 2 + training.framework.gradient_bytes)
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
    plain = whole * (8 if framework.is_current else 10)
    # The MLP keeps what its activation function reads and what it writes.
    mlp = 2 * shape.up_width if framework.keeps_all else shape.up_width + shape.ffn
    plain += 2 * split * (shape.qkv_width + shape.query_width + mlp)
    scores = 0 if training.attention == FLASH else 5 * shape.heads * training.seq * split
    kept = {"full": 2 * whole, "selective": plain, "none": plain + scores}[training.recompute]
    if training.recompute == "selective" and framework.recomputes_products:
        # Its input, its attention's output, and the outputs of the products that are not repeated.
        kept = 4 * whole + 2 * split * (2 * shape.query_width + shape.kv_width + shape.ffn)
    return kept, plain + scores
