"""Decides which of one rank's kernels communicate. `lockstep.py` adds what several ranks show."""

import re
from collections.abc import Sequence

from commbench.core.grouping import group_by
from commbench.jobs.record import CommKernel
from commbench.jobs.traces.events import Event
from commbench.jobs.traces.gpu_work import GpuWork
from commbench.jobs.traces.known_kernels import (
    COLLECTIVE_WORD,
    also_computes,
    known_kernel,
    only_computes,
    short_name,
)
from commbench.jobs.traces.rank_events import RankEvents, enclosing

GIVEN = "it matches --comm-kernels"
# An operator such as vllm::all_reduce. FSDP's annotations and copies have such names too.
COMM_OPERATOR = re.compile(
    rf"(?i)^nccl:|^(?!fsdp::|aten::|autograd::)\w+::\w*(?:{COLLECTIVE_WORD})(?!\w*(?:mm|matmul|copy))"
)


def comm_kernels(
    events: RankEvents, gpu: GpuWork, given: re.Pattern[str] | None
) -> dict[str, CommKernel]:
    """By their full names."""
    launches = group_by(zip(gpu.events, gpu.launches, strict=True), lambda two: two[0].name)
    evidence = {}
    for name, ((first, _), *_) in launches.items():
        if known := known_kernel(name):
            evidence[name] = f"its name is that of {known.library}"
        elif first.args.collective and not only_computes(name):
            evidence[name] = "the profiler gives it a collective"
        elif given and given.search(name):
            evidence[name] = GIVEN
    if operators := events.matching(COMM_OPERATOR):
        # An operator that launches a known kernel does its communication with that one.
        known_launches = [launch for name in evidence for _, launch in launches[name]]
        explained = {id(one) for stack in enclosing(known_launches, operators) for one in stack}
        operators = [one for one in operators if id(one) not in explained]
        for name, own in launches.items():
            is_open = operators and name not in evidence and not only_computes(name)
            if is_open and (operator := _launcher([launch for _, launch in own], operators)):
                evidence[name] = f"{operator} launches it"
    return {
        name: CommKernel(short_name(name), why, also_computes(name))
        for name, why in evidence.items()
    }


def _launcher(launches: Sequence[Event | None], operators: Sequence[Event]) -> str | None:
    """A kernel that also runs outside of such operators only prepares their data."""
    eager = [one for one in launches if one and "Graph" not in one.name]
    stacks = enclosing(eager, operators)
    return stacks[0][-1].name if stacks and all(stacks) else None
