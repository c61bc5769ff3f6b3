"""When the host was in the forward pass, the backward pass and the optimizer."""

import re
from collections.abc import Mapping

import numpy as np

from commbench.core.results import Floats
from commbench.jobs.intervals import is_within, union
from commbench.jobs.record import Phase
from commbench.jobs.traces.rank_events import RankEvents
from commbench.jobs.traces.steps import BACKWARD, OPTIMIZER, Steps

# Nothing marks a forward pass, so it is known by what it runs.
_OF_FORWARD = re.compile(
    r"^aten::(?:linear|matmul|mm|addmm|bmm|conv\dd|embedding)$|^Torch-Compiled Region"
    r"|^FSDP::(?:root_)?pre_forward|DataParallel\.forward$|^Forward \d"
)
_ZEROING = "Optimizer.zero_grad#"
# FSDP waits for its last reduction after the last function of the graph.
_OF_BACKWARD = (BACKWARD, "FSDP::root_post_backward_callback")


def host_phases(events: RankEvents, steps: Steps) -> dict[Phase, Floats]:
    if steps.kinds:
        edges_s = steps.host_edges_s.clip(max=events.end_s)
        return {"forward": np.column_stack([edges_s[:-1], edges_s[1:]])}
    functions = union(events.spans(events.named(*_OF_BACKWARD)))
    optimizer = union(events.spans(events.named(OPTIMIZER)))
    # With a closure, as in Lightning, the passes run inside the optimizer's step.
    last_s = np.r_[-np.inf, functions[:, 1]][np.searchsorted(functions[:, 1], optimizer[:, 1])]
    optimizer[:, 0] = np.maximum(optimizer[:, 0], last_s)
    forward_s = events.spans(events.matching(_OF_FORWARD))[:, 0]
    forward_s = forward_s[~is_within(forward_s, union(functions, optimizer))]
    # A backward pass goes on from function to function until something else begins.
    others_s = np.sort(np.r_[forward_s, optimizer[:, 0], steps.host_edges_s])
    gaps = np.column_stack([functions[:-1, 1], functions[1:, 0]])
    backward = union(functions, gaps[np.diff(np.searchsorted(others_s, gaps))[:, 0] == 0])
    # A forward pass lasts until the next backward pass of its step.
    starts_s = np.r_[backward[:, 0], np.inf]
    ends_s = starts_s[np.searchsorted(starts_s, forward_s)]
    forward = np.column_stack([forward_s, ends_s])
    breaks_s = np.sort(np.r_[optimizer[:, 0], steps.host_edges_s, events.end_s])
    is_direct = np.diff(np.searchsorted(breaks_s, forward, "right"))[:, 0] == 0
    return {"forward": union(forward[is_direct]), "backward": backward, "optimizer": optimizer}


def passes_around(
    events: RankEvents, host_s: Floats, phases: Mapping[Phase, Floats], steps: Steps
) -> tuple[np.ndarray, np.ndarray]:
    """For each time, the backward passes of its optimizer step before its own pass, and after."""
    ends_s = phases.get("backward", union())[:, 1]
    # Gradients that are zeroed between two passes, as in SAM, are not accumulated.
    updates = union(phases.get("optimizer", union()), events.spans(events.named(_ZEROING)))
    updates_s = np.sort(np.r_[-np.inf, updates[:, 0], steps.host_edges_s, np.inf])
    later = np.searchsorted(updates_s, host_s, "right").clip(1, len(updates_s) - 1)
    first, own, last = (
        np.searchsorted(ends_s, one, "right")
        for one in (updates_s[later - 1], host_s, updates_s[later])
    )
    return own - first, np.maximum(last - own - 1, 0)
