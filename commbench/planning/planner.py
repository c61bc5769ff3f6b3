"""Makes the plan for a request, and checks that it can be carried out."""

import os
from collections.abc import Callable
from dataclasses import replace

from commbench.core.chunks import check_case_count
from commbench.core.errors import UsageError
from commbench.core.models import ModelProfile
from commbench.core.plan import Group, Inspection, Plan, Sampling
from commbench.core.platforms import Expectation
from commbench.core.registry import benchmarks
from commbench.core.settings import parse_options, settings_of
from commbench.host.machine import Machine
from commbench.host.topology import Topology
from commbench.planning.requests import Request
from commbench.planning.world import (
    Resources,
    private_network_obstacle,
    resolve_links,
    resolve_world,
    world_notes,
)
from commbench.text.numbers import format_bytes, format_seconds

MAX_RUN_HOURS = 24


def make_plan(
    request: Request,
    machine: Machine,
    inspect: Callable[[Inspection], ModelProfile],
    topology: Topology | None = None,
) -> Plan:
    """For a launcher's ranks if there is a topology, and otherwise for new ones on `machine`."""
    benchmark = benchmarks()[request.benchmark]
    resources = Resources(machine, topology)
    world = resolve_world(parse_options(benchmark.settings, request.options), resources)
    request = request.on(world.device)
    options = parse_options(benchmark.settings, request.options)
    sampling = Sampling(*(options[one.option or key] for key, one in settings_of(Sampling).items()))
    notes = world_notes(world, resources)
    ranks, cores = resources.ranks_and_cores(world)
    hosts, cores_full = resources.hosts(world), ranks * world.threads >= cores
    has_bfloat16 = not world.on_cpu and resources.all_have(lambda one: one.has_bfloat16)
    planner = benchmark.planner(
        benchmark, options, world, sampling, hosts, cores_full, has_bfloat16, inspect, notes
    )
    planner.links = resolve_links(options["link"], world, resources, planner.emulates_link)
    planner.prepare()
    groups: list[Group] = []
    count = 0
    for sweep in (sweep for link in planner.links for sweep in planner.sweeps(link)):
        check_case_count(count := count + len(sweep))
        groups.append(planner.group(sweep))
    plan = Plan(world, planner.sampling, tuple(groups), options["label"], request.command, ())
    env = {name: text for name, text in planner.env.items() if name not in os.environ} | request.env
    plan = replace(plan, model=planner.model, env=env, **vars(options["expect"] or Expectation()))

    if plan.need_private_network(plan.cases):
        plan = replace(plan, link_obstacle=private_network_obstacle(world))
    if problem := plan.link_problem(plan.cases):
        notes.append(f"Some cases will be skipped, because {problem}.")

    # The ranks decide what fits. Cases that clearly cannot are reported now, and take no time.
    limit_bytes = resources.memory_share_bytes(world)
    fitting = [group for group in groups if plan.memory_bytes(group.cases[:1]) <= limit_bytes]
    if len(fitting) < len(groups) and world.on_cpu:
        notes.append(
            f"Some cases need more than the {format_bytes(limit_bytes)} of memory available per "
            "rank, and will be skipped."
        )
    hours = sampling.launches * sum(group.expected_s for group in fitting) / 3600
    if hours > MAX_RUN_HOURS and not sampling.time_limit_s:
        raise UsageError(
            f"This sweep would take roughly {hours:,.0f} hours; the limit is {MAX_RUN_HOURS}. "
            "Use fewer --iters, smaller sizes or a faster --link."
        )
    for case in (group.cases[0] for group in fitting):
        if (least_s := planner.least_sample_s(case)) > sampling.timeout_s:
            raise UsageError(
                f"One iteration of {format_bytes(case.size_bytes)} on the {case.link} link takes "
                f"at least {format_seconds(least_s)}, longer than --timeout "
                f"({sampling.timeout_s:g} s). Raise --timeout."
            )
    return replace(plan, notes=tuple(dict.fromkeys(notes)))
