"""Checks that every rank of a launcher's job was asked to measure the same."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from itertools import zip_longest

from commbench.core.errors import UsageError
from commbench.core.grouping import ranks_by
from commbench.core.plan import Plan
from commbench.planning.requests import Request
from commbench.text.wording import rank_list

MAX_LISTED = 6


def check_agreement(by_rank: Sequence[Sequence[Request]], plan: Callable[[Request], Plan]) -> None:
    """Two spellings of one plan agree."""
    plain = ([asdict(replace(one, origin=None, actual_env={})) for one in own] for own in by_rank)
    variants = ranks_by([json.dumps(one, sort_keys=True) for one in plain])
    ours, differing, lines = by_rank[0], [], []
    for ranks in variants.values():
        pairs = zip_longest(ours, by_rank[ranks[0]])
        if odd := next((pair for pair in pairs if not _agree(*pair, plan)), None):
            differing += ranks
            lines += [f"rank 0: {_command(odd[0])}", f"{rank_list(ranks)}: {_command(odd[1])}"]
    if differing:
        raise UsageError(
            f"The plan of {rank_list(differing)} differs from rank 0's. Give every rank the same "
            "command.",
            "\n".join(list(dict.fromkeys(lines))[:MAX_LISTED]),
        )


def _agree(ours: Request | None, theirs: Request | None, plan: Callable[[Request], Plan]) -> bool:
    if ours is None or theirs is None:
        return False
    if replace(theirs, origin=ours.origin) == ours:
        return True
    # Planning builds the model, and a rank must not run code that only another rank named.
    if (theirs.env, theirs.options.get("model")) != (ours.env, ours.options.get("model")):
        return False
    if theirs.benchmark != ours.benchmark:
        return False
    own = plan(ours)
    try:
        other = plan(theirs)
    except UsageError:
        return False
    return _measuring(own) == _measuring(other)


def _measuring(plan: Plan) -> object:
    return plan.world, plan.cases, plan.sampling.counts


def _command(request: Request | None) -> str:
    return request.command if request else "nothing more"
