"""Checks a request and makes its plan, with a time budget for each group."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from commbench.spec.collectives import COLLECTIVES, PEER_SPELLINGS
from commbench.spec.errors import UsageError, check_range, choose
from commbench.spec.machine import Machine
from commbench.spec.memory import rank_memory_bytes
from commbench.spec.models import MODELS
from commbench.spec.options import CollectiveOptions, StepOptions, command_line, read_options
from commbench.spec.plan import DDP_STEP, MIN_ROUNDS, Case, Group, Plan, Sampling, World
from commbench.spec.sweeps import Sweep, collective_sweeps, step_sweeps
from commbench.spec.units import format_bytes, format_seconds
from commbench.spec.world import resolve_links, resolve_world, world_notes

MAX_ITERS = 1_000_000
MAX_RUN_HOURS = 24
MAX_LABEL_LENGTH = 200

# Seconds of sampling a case, unless it reaches the wanted precision sooner.
COLLECTIVE_BUDGET_S = 1.0
CHUNK_SWEEP_BUDGET_S = 1.8
SLOW_CASE_BUDGET_S = 3.0
STEP_BUDGET_S = 20.0


def make_plan(benchmark: str, given: Mapping[str, Any], machine: Machine) -> Plan:
    benchmark = choose("benchmark", benchmark, [*COLLECTIVES, DDP_STEP], PEER_SPELLINGS)
    options: StepOptions | CollectiveOptions
    if benchmark == DDP_STEP:
        options = read_options(StepOptions, given)
    else:
        options = read_options(CollectiveOptions, given)
    check_range("--iters", options.iters, 1, MAX_ITERS)
    check_range("--warmup", options.warmup, 0, MAX_ITERS)
    check_range("--timeout", options.timeout, 1, 10**6)
    _check_label(options.label or "")
    sampling = Sampling(options.iters, options.warmup, options.timeout)

    world = resolve_world(options, machine)
    notes = world_notes(world, machine)
    if isinstance(options, StepOptions):
        links = resolve_links(options, world, machine, overlap=True)
        sweeps = step_sweeps(options, world, links, machine.cores, notes)
    else:
        links = resolve_links(options, world, machine, options.overlap)
        sweeps = collective_sweeps(benchmark, options, world, links, notes)

    groups = tuple(_group(sweep, world, sampling) for sweep in sweeps)
    # Ranks decide what fits. What is plain already takes no time, and is worth saying now.
    fitting = [
        group
        for group in groups
        if world.world_size * rank_memory_bytes(group.cases[:1], world) <= machine.memory_bytes
    ]
    if len(fitting) < len(groups) and world.device == "cpu":
        notes.append(
            f"Some cases need more than this machine's {format_bytes(machine.memory_bytes)} "
            "of memory, and will be skipped."
        )
    _check_duration(fitting, world, sampling)
    command = command_line(benchmark, options)
    return Plan(world, sampling, groups, options.label or None, command, tuple(notes))


def _check_label(label: str) -> None:
    if len(label) > MAX_LABEL_LENGTH:
        raise UsageError(f"--label is longer than the limit of {MAX_LABEL_LENGTH} characters.")
    try:
        label.encode()
    except UnicodeEncodeError:
        raise UsageError("--label is not valid UTF-8 text.") from None


def _group(cases: Sweep, world: World, sampling: Sampling) -> Group:
    first = cases[0]
    round_s = sum(_guess_round_s(case, world) for case in cases)
    if first.is_step:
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
    return Group(cases, budget_s, sampling_s + (2 + (sampling.warmup or 0)) * round_s)


def _guess_round_s(case: Case, world: World) -> float:
    bytes_s, flop_s = (1.2e9, 5e10) if world.device == "cpu" else (5e10, 2e13)
    chunks = case.size_bytes / case.chunk_bytes if case.chunk_bytes and not case.is_step else 1
    transfer_s = max(case.size_bytes / bytes_s + chunks * 2e-4, case.wire_s(world.world_size))
    if case.model is not None:
        flop = (case.batch or 1) * MODELS[case.model].step_flop(case.seq)
        return 1.5 * flop / flop_s + 2 * transfer_s
    if case.compute is None:
        return case.ops_per_sample * transfer_s
    return case.ops_per_sample * (1.5 * transfer_s + 2 * case.work_s(transfer_s, flop_s))


def _least_sample_s(case: Case, world: World) -> float:
    wire_s = case.wire_s(world.world_size)
    # No device reaches 10^16 operations a second.
    return case.ops_per_sample * max(wire_s, case.work_s(wire_s, 1e16))


def _check_duration(groups: list[Group], world: World, sampling: Sampling) -> None:
    hours = sum(group.expected_s for group in groups) / 3600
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
