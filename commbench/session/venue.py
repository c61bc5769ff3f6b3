"""Makes the plans, and opens the site for them. Stays light until a process has to start."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property
from typing import TYPE_CHECKING

from commbench.core.backends import MPI
from commbench.core.errors import RunError, UsageError
from commbench.core.machine import probe_machine
from commbench.core.models import ModelProfile
from commbench.core.plan import Inspection, Plan
from commbench.core.roster import differences
from commbench.core.variables import check_suite_variables
from commbench.launch.agreement import check_agreement
from commbench.launch.launcher import find_launcher
from commbench.planning.planner import check_timeout, make_plan
from commbench.planning.requests import Request, blaming
from commbench.planning.reuse import batches

if TYPE_CHECKING:
    from commbench.launch.leader import LeaderSite
    from commbench.launch.site import Site


class Venue:
    def __init__(self, stack: ExitStack, leader: LeaderSite | None, verbose: bool) -> None:
        self._stack, self._leader, self._verbose = stack, leader, verbose

    @cached_property
    def site(self) -> Site:
        from commbench.launch.site import Site, open_board

        return self._leader or Site(self._stack.enter_context(open_board()), self._verbose)

    def plans(
        self, requests: Sequence[Request], before_building: Callable[[str], None]
    ) -> list[Plan]:
        machine, roster = probe_machine(), self._leader.roster if self._leader else None

        @cache
        def inspect(inspection: Inspection, env: tuple[tuple[str, str], ...]) -> ModelProfile:
            before_building(inspection.name)
            from commbench.launch.inspection import inspect_model

            return inspect_model(self.site, inspection, dict(env))

        def plan(request: Request) -> Plan:
            env = tuple(request.env.items())
            with blaming(request.origin):
                check_suite_variables(request.env, local=roster is None)
                return make_plan(request, machine, lambda task: inspect(task, env), roster)

        if self._leader:
            check_agreement(self._leader.requests, plan)
        plans = list(map(plan, requests))
        of_mpi = [one for one in plans if one.world.backend == MPI and one.world.launcher]
        if sum(batch[0].sampling.launches for batch in batches(of_mpi)) > 1:
            raise UsageError(
                "MPI can start only once in a launcher's job. With --backend mpi, leave out "
                "--launches, and give a suite's runs the same env, placement and timeout."
            )
        return plans


@contextmanager
def open_venue(
    requests: Sequence[Request], launcher_name: str | None, verbose: bool
) -> Iterator[Venue | None]:
    """On a launcher's ranks other than 0 this does their whole part first, and yields None."""
    launcher = find_launcher(launcher_name)
    with ExitStack() as stack:
        if launcher is None:
            yield Venue(stack, None, verbose)
            return
        for request in requests:
            with blaming(request.origin):
                launcher.check_ranks(request.options["ranks"])
                check_timeout(request.options["timeout"])
        timeout_s = requests[0].options["timeout"]
        if launcher.rank > 0:
            from commbench.launch.follower import follow

            follow(launcher, requests, timeout_s, verbose)
            yield None
            return
        from commbench.launch.leader import lead

        leader = stack.enter_context(lead(launcher, requests, timeout_s, verbose))
        try:
            yield Venue(stack, leader, verbose)
        except RunError as error:
            # Ranks that fail before they have joined never get to compare their versions.
            clues = differences([member.versions for member in leader.roster.members])
            error.details = "\n".join([error.details, *clues]).strip()
            raise
