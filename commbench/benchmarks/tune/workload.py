"""Runs `tune` on a rank: profiles a step, picks caps by simulation, and times them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from commbench.benchmarks.ddp.spec import DdpCase, DdpFacts, torch_has_uneven_caps
from commbench.benchmarks.ddp.workload import DdpWorkloads
from commbench.benchmarks.tune.costs import typical_forward_s
from commbench.benchmarks.tune.profiling import CostProbe
from commbench.benchmarks.tune.spec import TuneCase, TuneFacts
from commbench.core.case import Case, Chunk
from commbench.core.plan import MIN_ROUNDS, Group
from commbench.core.results import CaseResult
from commbench.core.units import MIB
from commbench.tuning.caps import cap_order
from commbench.tuning.search import CapSearch
from commbench.tuning.simulation import STEP_COSTS, StepCosts
from commbench.worker.rank_runner import RankRunner, Ready, skipped

# The best even cap and the best uneven ones.
LEAST_PICKS = 2
# What profiling takes: a fraction of the whole time, and of the sampling budget.
PROFILING_SHARE, PROFILING_BUDGET_SHARE = 0.3, 0.4


def run(runner: RankRunner, groups: Sequence[Group]) -> None:
    for group in groups:
        runner.finish(_tune(runner, group))


def _tune(runner: RankRunner, group: Group) -> list[CaseResult]:
    number = runner.start(group.cases)
    runner.next_stage(PROFILING_SHARE * group.expected_s)
    costs = _profile(runner, group)
    runner.next_stage((1 - PROFILING_SHARE) * group.expected_s)
    if isinstance(costs, str):
        return skipped(group.cases, number, costs)
    runner.report("simulating", 0.0)
    picks = _pick_cases(cast(Sequence[TuneCase], group.cases), costs, group.budget_s)
    # Only cases in the same rounds can be compared, so the last picks go if memory is short.
    for count in range(len(picks), 0, -1) or [0]:
        cases: tuple[Case, ...] = (*group.cases, *picks[:count])
        if not isinstance(workloads := runner.allocate(DdpWorkloads, cases), str):
            break
    if isinstance(workloads, str):
        return skipped(cases, number, workloads)
    results = runner.measure([Ready(replace(group, cases=cases), number, workloads)])
    # Only rank 0 has all ranks' samples.
    has_samples = runner.peers.rank == 0 and results[0].status == "ok"
    return _with_predictions(results, costs) if has_samples else results


def _profile(runner: RankRunner, group: Group) -> StepCosts | str:
    probe = runner.allocate(CostProbe, group.cases)
    if isinstance(probe, str):
        return probe
    probe.connect(runner.setting_up)
    budget_s, left_s = PROFILING_BUDGET_SHARE * group.budget_s, runner.stage_left_s()
    with runner.on_link(group.cases[0].link):
        loop = runner.timing_loop(lambda phase, done: runner.sampling("profiling", done))
        return probe.measure(loop, budget_s if left_s is None else min(budget_s, left_s + 1e-3))


def _pick_cases(planned: Sequence[TuneCase], costs: StepCosts, budget_s: float) -> list[TuneCase]:
    """The most promising first. All ranks have the same costs, and so pick the same cases."""
    first, search = planned[0], CapSearch(costs, planned[0].bucket_rule)
    caps = search.picks([case.chunk for case in planned], torch_has_uneven_caps())
    # The simulation knows nothing of the other settings, so each is added to the best even cap.
    others, case = [], first.chunked(search.best_even_cap)
    for name in first.searched or ():
        others.append(case.with_settings(name))
        # Bucket views only remove copies, so the settings after them are tried with them.
        case = others[-1] if name == "bucket_view" else case
    affordable = int(budget_s / (MIN_ROUNDS * 1.5 * search.predicted_s("default")))
    count = max(affordable - len(planned) - len(others), LEAST_PICKS)
    with_caps = list(map(first.chunked, caps[:count]))
    return [*with_caps[:1], *others, *with_caps[1:]]


def _with_predictions(timed: Sequence[CaseResult], costs: StepCosts) -> list[CaseResult]:
    """The timed results, and one that is only predicted for each other cap on the curve."""
    first = timed[0]
    rule = cast(DdpCase, first.case).bucket_rule
    search = CapSearch(costs.with_forward_s(typical_forward_s(timed)), rule)
    largest = [costs.largest_load_bytes]
    slowdown = costs.beside_compute.at(largest)[0] / costs.alone.at(largest)[0]
    # Small transfers mostly wait for a core, so their slowdown does not apply to large ones.
    telling = costs.largest_load_bytes >= MIB

    others = [result for result in timed if cast(TuneCase, result.case).changes]
    results: dict[Chunk, CaseResult] = {one.case.chunk: one for one in timed if one not in others}
    cap: Chunk
    for cap in search.curve():
        facts = DdpFacts(
            params=cast(DdpFacts, first.facts).params, bucket_bytes=search.bucket_bytes(cap)
        )
        results.setdefault(cap, CaseResult(first.case.chunked(cap), first.group, "ok", facts=facts))
    for cap, result in results.items():
        # A prediction is valid only if the simulated buckets are those that DDP built.
        if search.bucket_bytes(cap) == result.facts.transfer_bytes:
            facts = TuneFacts(
                **vars(replace(result.facts, predicted_s=search.predicted_s(cap))),
                compute_loss=costs.compute_loss if telling else None,
                transfer_slowdown=slowdown if telling else None,
                step_costs=STEP_COSTS.dump_json(costs).decode() if cap == "default" else None,
            )
            results[cap] = replace(result, facts=facts)
    return [*(results[cap] for cap in sorted(results, key=cap_order)), *others]
