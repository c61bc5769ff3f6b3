"""Estimates of what a rank allocates, to skip a case before the kernel kills the rank."""

from __future__ import annotations

from collections.abc import Sequence

from commbench.spec.collectives import COLLECTIVES
from commbench.spec.models import MODELS
from commbench.spec.plan import Case, World


def rank_memory_bytes(cases: Sequence[Case], world: World) -> int:
    """Memory a rank needs, beyond torch itself, while `cases` take turns."""
    case = cases[0]
    if case.model is not None:
        # Parameters, gradients, the buffer of the transfers timed alone, and each cap's buckets.
        copies = 3 + len(cases)
        activations = (case.batch or 1) * MODELS[case.model].activation_bytes(case.seq)
        return copies * case.size_bytes + activations
    collective = COLLECTIVES[case.benchmark]
    if not collective.sharded:
        return case.size_bytes
    # Gloo works on a copy. The allocator may still hold a chunked reduction's copies as well.
    staging_bytes = (1 + collective.reduces) * case.size_bytes if world.backend == "gloo" else 0
    return case.size_bytes + case.size_bytes // world.world_size + staging_bytes
