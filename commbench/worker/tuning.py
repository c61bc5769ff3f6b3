"""What `tune` adds to a sweep: it chooses the caps to time, and keeps its predictions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from commbench.analysis.overlap import slowest
from commbench.analysis.search import CapSearch
from commbench.analysis.simulation import StepCosts
from commbench.spec.chunks import chunk_order
from commbench.spec.machine import torch_has_uneven_caps
from commbench.spec.plan import Case
from commbench.spec.results import CaseResult, Facts


def pick_cases(planned: Sequence[Case], costs: StepCosts) -> list[Case]:
    """The most promising first. Ranks have the same costs, and so come to the same picks."""
    search = CapSearch(planned[0], costs)
    caps = search.picks([case.chunk for case in planned], torch_has_uneven_caps())
    return [planned[0].chunked(cap) for cap in caps]


def with_predictions(timed: Sequence[CaseResult], costs: StepCosts) -> list[CaseResult]:
    """The timed results, and one that is only predicted for each other cap on the curve."""
    first = timed[0]
    # No cap changes the forward pass, so it shows how fast the machine was by then.
    forward_s = np.median([slowest(result.samples, "forward_s") for result in timed])
    search = CapSearch(first.case, costs.with_forward_s(float(forward_s)))
    largest = costs.alone.sizes_bytes[-1:]
    slowdown = costs.beside_compute.at(largest)[0] / costs.alone.at(largest)[0]

    results = {result.case.chunk: result for result in timed}
    for cap in search.curve():
        facts = Facts(params=first.facts.params, bucket_bytes=search.bucket_bytes(cap))
        results.setdefault(cap, CaseResult(first.case.chunked(cap), first.group, "ok", facts=facts))
    for cap, result in results.items():
        # A prediction for other buckets than DDP really made would say nothing of its step.
        if search.bucket_bytes(cap) == result.facts.bucket_bytes:
            facts = replace(
                result.facts,
                predicted_s=search.predicted_s(cap),
                compute_loss=costs.compute_loss,
                transfer_slowdown=slowdown,
            )
            results[cap] = replace(result, facts=facts)
    return [results[cap] for cap in sorted(results, key=chunk_order)]
