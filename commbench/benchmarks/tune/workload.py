"""What `tune` adds to a sweep: it chooses the caps to time, and keeps its predictions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from commbench.benchmarks.tune.costs import typical_forward_s
from commbench.benchmarks.tune.search import CapSearch
from commbench.benchmarks.tune.simulation import STEP_COSTS, StepCosts
from commbench.core.chunks import chunk_order
from commbench.core.machine import torch_has_uneven_caps
from commbench.core.plan import MIN_ROUNDS, Case, Chunk
from commbench.core.results import CaseResult, Facts
from commbench.core.units import MIB

# The best even cap and the best uneven ones.
LEAST_PICKS = 2


def pick_cases(planned: Sequence[Case], costs: StepCosts, budget_s: float) -> list[Case]:
    """The most promising first. Ranks have the same costs, and so come to the same picks."""
    search = CapSearch(planned[0], costs)
    caps = search.picks([case.chunk for case in planned], torch_has_uneven_caps())
    affordable = int(budget_s / (MIN_ROUNDS * search.predicted_s("default"))) - len(planned)
    return [planned[0].chunked(cap) for cap in caps[: max(affordable, LEAST_PICKS)]]


def with_predictions(timed: Sequence[CaseResult], costs: StepCosts) -> list[CaseResult]:
    """The timed results, and one that is only predicted for each other cap on the curve."""
    first = timed[0]
    search = CapSearch(first.case, costs.with_forward_s(typical_forward_s(timed)))
    largest = [costs.largest_load_bytes]
    slowdown = costs.beside_compute.at(largest)[0] / costs.alone.at(largest)[0]
    # Small transfers wait for a core, which says nothing of large ones.
    telling = costs.largest_load_bytes >= MIB

    results: dict[Chunk, CaseResult] = {result.case.chunk: result for result in timed}
    cap: Chunk
    for cap in search.curve():
        facts = Facts(params=first.facts.params, bucket_bytes=search.bucket_bytes(cap))
        results.setdefault(cap, CaseResult(first.case.chunked(cap), first.group, "ok", facts=facts))
    for cap, result in results.items():
        # A prediction for other buckets than DDP really made would say nothing of its step.
        if search.bucket_bytes(cap) == result.facts.bucket_bytes:
            facts = replace(
                result.facts,
                predicted_s=search.predicted_s(cap),
                compute_loss=costs.compute_loss if telling else None,
                transfer_slowdown=slowdown if telling else None,
                step_costs=STEP_COSTS.dump_json(costs).decode() if cap == "default" else None,
            )
            results[cap] = replace(result, facts=facts)
    return [results[cap] for cap in sorted(results, key=chunk_order)]
