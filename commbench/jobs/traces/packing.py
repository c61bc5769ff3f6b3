"""The compute that only fills and empties the buffers of DDP's and FSDP's calls."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from commbench.jobs.intervals import covered_s, union
from commbench.jobs.record import Call
from commbench.jobs.traces.rank_events import RankEvents

_ANNOTATIONS = {
    "allgather": re.compile("^FSDP::all_gather"),
    "reduce-scatter": re.compile("^FSDP::post_backward_reduce"),
    "allreduce": re.compile("reducer::(?:mul_out|copy_bucket_to_grad)"),
}


def with_packing(calls: Sequence[Call], events: RankEvents) -> list[Call]:
    """Each copy counts for the nearest call. A GPU makes most of them beside its other work."""
    found = list(calls)
    for operation, pattern in () if events.kernels else _ANNOTATIONS.items():
        own = [n for n, call in enumerate(calls) if call.operation == operation and call.library]
        own.sort(key=lambda n: calls[n].launch_s)
        if own and len(spans := union(events.spans(events.matching(pattern)))):
            launches_s = np.array([calls[n].launch_s for n in own])
            nearest = np.searchsorted((launches_s[:-1] + launches_s[1:]) / 2, spans.mean(axis=1))
            sums_s = np.bincount(nearest, covered_s(events.cpu_compute, spans), len(own))
            for number, packing_s in zip(own, sums_s.tolist(), strict=True):
                found[number] = replace(calls[number], packing_s=packing_s)
    return found
