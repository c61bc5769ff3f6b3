"""Checks a request and makes its plan, with a time budget for each group."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from commbench.benchmarks.collectives.spec import collective_sweeps, pair_sweeps
from commbench.benchmarks.ddp.spec import DdpRequest
from commbench.benchmarks.steps.spec import StepRequest
from commbench.benchmarks.strategies.spec import (
    EmbeddingRequest,
    FsdpRequest,
    Request3d,
    ServerRequest,
)
from commbench.core.chunks import Sweep
from commbench.core.collectives import PAIRS
from commbench.core.errors import UsageError, check_label, check_range
from commbench.core.machine import Machine
from commbench.core.memory import rank_memory_bytes
from commbench.core.models import ModelProfile
from commbench.core.options import StepOptions
from commbench.core.plan import (
    DDP_STEP,
    EMBEDDING_STEP,
    FSDP_STEP,
    MIN_ROUNDS,
    PS_STEP,
    STEP_3D,
    TUNE,
    TUNE_PICKS,
    Case,
    Group,
    Inspection,
    Plan,
    Sampling,
    World,
)
from commbench.core.roster import Roster
from commbench.core.units import format_bytes, format_seconds, parse_expected_rate
from commbench.planning.requests import Request, typed_options
from commbench.planning.world import (
    Resources,
    resolve_links,
    resolve_world,
    rough_speeds,
    world_notes,
)

MAX_ITERS = 1_000_000
MAX_LAUNCHES = 100
MAX_RUN_HOURS = 24

# Seconds of sampling a case, unless it reaches the wanted precision sooner.
COLLECTIVE_BUDGET_S = 1.0
CHUNK_SWEEP_BUDGET_S = 1.8
SLOW_CASE_BUDGET_S = 3.0
STEP_BUDGET_S = 20.0
TUNE_BUDGET_S = 10.0
# Roughly how many steps `tune` takes to measure its costs.
TUNE_PROBE_STEPS = 20

_STEP_REQUESTS: dict[str, type[StepRequest[Any]]] = {
    DDP_STEP: DdpRequest,
    TUNE: DdpRequest,
    FSDP_STEP: FsdpRequest,
    STEP_3D: Request3d,
    PS_STEP: ServerRequest,
    EMBEDDING_STEP: EmbeddingRequest,
}
# On CPUs the others wait for each transfer, so an emulated link would show no more overlap.
_STEPS_THAT_HIDE = (DDP_STEP, TUNE, PS_STEP, EMBEDDING_STEP)


def make_plan(
    request: Request,
    machine: Machine,
    inspect: Callable[[Inspection], ModelProfile],
    roster: Roster | None = None,
) -> Plan:
    """`inspect` builds a model of unknown shape. That is slow, so the options are checked first.

    With a roster the plan is for a launcher's ranks, and otherwise for new ones on `machine`.
    """
    benchmark, options = request.benchmark, typed_options(request.benchmark, request.options)
    check_range("--iters", options.iters, 1, MAX_ITERS)
    check_range("--warmup", options.warmup, 0, MAX_ITERS)
    check_range("--launches", options.launches, 1, MAX_LAUNCHES)
    check_timeout(options.timeout)
    check_label(options.label or "")
    expect_bit_s = None if options.expect is None else parse_expected_rate(options.expect)
    sampling = Sampling(options.iters, options.warmup, options.timeout, options.launches)

    resources = Resources(machine, roster)
    world = resolve_world(options, resources)
    notes = world_notes(world, resources)
    model = None
    if isinstance(options, StepOptions):
        links = resolve_links(options, world, resources, overlap=benchmark in _STEPS_THAT_HIDE)
        steps = _STEP_REQUESTS[benchmark](benchmark, options, world, links)
        model = steps.known_profile() or inspect(steps.inspection(sampling))
        ranks, cores = resources.crowding(world)
        sweeps = steps.sweeps(model, ranks * world.threads >= cores, notes)
    else:
        links = resolve_links(options, world, resources, options.overlap)
        sweeps_of = pair_sweeps if benchmark == PAIRS else partial(collective_sweeps, benchmark)
        sweeps = sweeps_of(options, world, resources.hosts(world), links, notes)

    groups = tuple(_group(sweep, world, sampling, model) for sweep in sweeps)
    # Ranks decide what fits. What is plain already takes no time, and is worth saying now.
    share_bytes = resources.memory_share_bytes(world)
    fitting = [
        group for group in groups if rank_memory_bytes(group.cases[:1], world, model) <= share_bytes
    ]
    if len(fitting) < len(groups) and world.device == "cpu":
        notes.append(
            f"Some cases need more than the {format_bytes(share_bytes)} of memory that a rank "
            "can have, and will be skipped."
        )
    _check_duration(fitting, world, sampling)
    return Plan(
        world,
        sampling,
        groups,
        options.label or None,
        request.command,
        tuple(dict.fromkeys(notes)),
        model,
        request.env,
        expect_bit_s,
    )


def check_timeout(timeout_s: float) -> None:
    check_range("--timeout", timeout_s, 1, 10**6)


def _group(cases: Sweep, world: World, sampling: Sampling, model: ModelProfile | None) -> Group:
    first = cases[0]
    round_s = sum(_guess_round_s(case, world, model) for case in cases)
    untimed_s = 0.0
    if first.benchmark == TUNE:
        step_s, count = round_s / len(cases), len(cases) + TUNE_PICKS
        round_s, untimed_s = count * step_s, TUNE_PROBE_STEPS * step_s
        budget_s = min(max(40 * round_s, count), TUNE_BUDGET_S * count)
    elif first.is_step:
        # On loopback little can overlap, so the emulated links get more of the time.
        most_s = STEP_BUDGET_S if first.emulated or world.device != "cpu" else STEP_BUDGET_S / 2
        budget_s = min(max(40 * round_s, 2 * len(cases)), most_s * len(cases))
    elif first.compute or first.emulated:
        budget_s = SLOW_CASE_BUDGET_S * len(cases)
    else:
        budget_s = COLLECTIVE_BUDGET_S if len(cases) == 1 else CHUNK_SWEEP_BUDGET_S * len(cases)
    if sampling.iters is None:
        sampling_s = max(MIN_ROUNDS * round_s, budget_s)
    else:
        sampling_s = sampling.iters * round_s
    return Group(cases, budget_s, untimed_s + sampling_s + (2 + (sampling.warmup or 0)) * round_s)


def _guess_round_s(case: Case, world: World, model: ModelProfile | None) -> float:
    bytes_s, flop_s = rough_speeds(world)
    chunks = case.size_bytes / case.chunk_bytes if case.chunk_bytes and not case.is_step else 1
    transfer_s = max(case.size_bytes / bytes_s + chunks * 2e-4, case.wire_s(world.world_size))
    if model is not None:
        compute_s = (case.accumulate or 1) * (case.batch or 1) * model.sample_s
        if case.is_strategy:
            compute_s *= (1 + (case.ideal_bubble or 0)) / ((case.tp or 1) * (case.pp or 1))
            # Roughly how often the gradients' size is sent.
            transfer_s *= {FSDP_STEP: 3, PS_STEP: 2}.get(case.benchmark, 0.1)
            return 2 * (compute_s + transfer_s)
        return 1.5 * compute_s + 2 * transfer_s if case.measures_overlap else compute_s + transfer_s
    if case.compute is None:
        return case.ops_per_sample * transfer_s
    return case.ops_per_sample * (1.5 * transfer_s + 2 * case.work_s(transfer_s, flop_s))


def _least_sample_s(case: Case, world: World) -> float:
    wire_s = case.least_transfer_s(world.world_size)
    # No device reaches 10^16 operations a second.
    return case.ops_per_sample * max(wire_s, case.work_s(wire_s, 1e16))


def _check_duration(groups: list[Group], world: World, sampling: Sampling) -> None:
    hours = sampling.launches * sum(group.expected_s for group in groups) / 3600
    if hours > MAX_RUN_HOURS:
        raise UsageError(
            f"This sweep would take roughly {hours:,.0f} hours; the limit is {MAX_RUN_HOURS}. "
            "Use fewer --iters, smaller sizes or a faster --link."
        )
    for case in (group.cases[0] for group in groups):
        if (least_s := _least_sample_s(case, world)) > sampling.timeout_s:
            raise UsageError(
                f"One sample of {format_bytes(case.size_bytes)} on the {case.link} link takes "
                f"at least {format_seconds(least_s)}, longer than --timeout "
                f"({sampling.timeout_s:g} s). Raise --timeout."
            )
