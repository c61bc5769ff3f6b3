"""The peak GPU memory of a layout, following Korthikanti et al. 2022."""

from commbench.prediction.layouts import Layout, Training

# The rest goes to the CUDA context, the libraries' buffers and fragmentation.
USABLE_SHARE = 0.9
# Bytes per parameter, by the ZeRO stage that shards them: Adam's 32-bit weights and two states,
# 16-bit gradients, 16-bit weights.
_STATE_BYTES = {1: 12, 2: 2, 3: 2}
# 16-bit logits, their 32-bit copy, and its softmax.
_LOGIT_BYTES = 10


def held_params(training: Training, layout: Layout) -> float:
    """On the first stage. The last has as many, for its copy of the embeddings."""
    layers = layout.stage_layers(training) * training.layer_params
    return (layers + training.vocab * training.hidden) / layout.tp + training.seq * training.hidden


def state_bytes(training: Training, layout: Layout) -> float:
    each = sum(
        size / (layout.dp if training.zero >= stage else 1) for stage, size in _STATE_BYTES.items()
    )
    # A layer's gradient before it is scattered, and the weights of this layer and the next.
    gathered = 2 * ((training.zero >= 2) + 2 * (training.zero == 3)) * (layout.dp > 1)
    return each * held_params(training, layout) + gathered * training.layer_params / layout.tp


def activation_bytes(training: Training, layout: Layout) -> float:
    tp, pp, tokens = layout.tp, layout.pp, layout.microbatch_size * training.seq
    values = tokens * training.hidden
    whole = values / (tp if training.sequence_parallel else 1)
    plain, scores = 10 * whole + 24 * values / tp, 5 * training.heads * training.seq * tokens / tp
    kept = {"full": 2 * whole, "selective": plain, "none": plain + scores}[training.recompute]
    # The layer that is being recomputed holds all of its activations.
    working = plain + scores - kept
    chunks = layout.interleave
    ahead = [pp, 1] if chunks == 1 else [pp + (pp - 1) / chunks, pp - (pp - 1) / chunks]
    first, last = (
        kept * layout.stage_layers(training) * min(count, layout.microbatches(training))
        for count in ahead
    )
    return max(first + working, last + max(working, _LOGIT_BYTES * tokens * training.vocab / tp))
