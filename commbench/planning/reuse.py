"""Which plans can run on the same ranks, one after the other."""

from collections.abc import Sequence

from commbench.core.models import is_own_code
from commbench.core.plan import Plan


def batches(plans: Sequence[Plan]) -> list[list[Plan]]:
    """Each plan joins the first batch whose ranks it can reuse without affecting its results."""
    found: list[list[Plan]] = []
    for plan in plans:
        if batch := next((batch for batch in found if _can_follow(plan, batch[-1])), None):
            batch.append(plan)
        else:
            found.append([plan])
    return found


def _can_follow(plan: Plan, last: Plan) -> bool:
    settings = [
        (
            one.world,
            one.env,
            one.sampling.timeout_s,
            one.is_retry,
            one.probes_links,
            one.has_private_network,
        )
        for one in (plan, last)
    ]
    # A socket that was rate-limited keeps part of that state.
    stays_paced = last.cases[-1].emulated and not all(case.emulated for case in plan.cases)
    launched_once = plan.sampling.launches == last.sampling.launches == 1
    is_clean = not (stays_paced or _ran_user_code(last))
    return settings[0] == settings[1] and launched_once and is_clean


def _ran_user_code(plan: Plan) -> bool:
    """A user's code may have changed anything in the process."""
    return is_own_code(name) if (name := plan.cases[0].user_code) else False
