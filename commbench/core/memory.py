"""Estimates of what a rank allocates, to skip a case before the kernel kills the rank."""

from __future__ import annotations

from collections.abc import Sequence

from commbench.core.backends import JAX, RING, second_buffer_bytes
from commbench.core.collectives import COLLECTIVES
from commbench.core.knobs import OPTIMIZER_STATES
from commbench.core.models import ModelProfile
from commbench.core.plan import Case, World


def rank_memory_bytes(cases: Sequence[Case], world: World, model: ModelProfile | None) -> int:
    """Memory a rank needs, beyond torch itself, while `cases` take turns."""
    case = cases[0]
    if model is not None and case.is_strategy:
        return _strategy_bytes(cases, world.world_size, model)
    if model is not None:
        # The steps with communication off have an optimizer of their own.
        states = 2 * OPTIMIZER_STATES[str(case.optimizer)]
        # Compression needs room to work in, and PowerSGD keeps each cap's error.
        compressing = len(cases) if case.compressed else 0
        # Gradients and each cap's buckets; weights and the buffer of the transfers timed alone.
        copies = 1 + len(cases) + states + compressing
        activations = (case.batch or 1) * model.activation_bytes
        return copies * case.size_bytes + 2 * model.weight_bytes + activations
    collective = COLLECTIVES[case.benchmark]
    own_bytes = case.size_bytes + second_buffer_bytes(case, world.world_size, world.backend)
    if world.backend == JAX:
        # Each case has its own copy of the input, and keeps its last output.
        return (1 + len(cases)) * own_bytes
    scratch = collective.reduces and any(one.algo == RING for one in cases)
    # Gloo works on a copy. The allocator may still hold a chunked reduction's copies as well.
    staged = world.backend == "gloo" and collective.second_buffer == "part"
    return own_bytes + (scratch + staged * (1 + collective.reduces)) * case.size_bytes


def _strategy_bytes(cases: Sequence[Case], ranks: int, model: ModelProfile) -> int:
    case = cases[0]
    # The check takes one plain step with the whole model, and keeps its gradients.
    checking_bytes = 2 * model.weight_bytes + model.gradient_bytes
    # Weights, gradients and two optimizers' states, of the share that a rank holds.
    copies: float = 2 + 2 * OPTIMIZER_STATES[str(case.optimizer)]
    if case.servers:
        # A worker has the whole model, and a server a buffer for each worker.
        copies = max((copies + case.replicas(ranks)) / case.servers, 2)
    else:
        copies /= case.shard_size or ranks
    activations = (case.batch or 1) * model.activation_bytes
    return checking_bytes + int(len(cases) * copies * case.size_bytes) + activations
