"""How unevenly all-to-alls spread their data over the ranks."""

from collections.abc import Sequence

import numpy as np

from commbench.core.results import Floats
from commbench.jobs.matching import Instance
from commbench.jobs.totals import Imbalance


def is_uneven(instance: Instance) -> bool:
    return instance.first.operation == "alltoall" and any(
        len(set(call.sent_splits + call.received_splits)) > 1 for call in instance.calls.values()
    )


def imbalance_of(instances: Sequence[Instance]) -> Imbalance | None:
    """Of calls in one process group, weighted by their sizes. The busiest rank can change."""
    members = instances[0].group.members
    loads = [found for one in instances if (found := _loads(one)) is not None and found.any()]
    if not loads or len(members) < 2:
        return None
    share = float(np.max(loads, axis=1).sum() / np.sum(loads))
    return Imbalance(members[int(np.sum(loads, axis=0).argmax())], share, share * len(members))


def _loads(instance: Instance) -> Floats | None:
    """What each rank of the group receives, or sends if that is more uneven.

    With the traces of only some ranks, it is what those ranks exchange with each.
    """
    if instance.first.operation != "alltoall":
        return None
    calls, size = instance.calls.values(), len(instance.group.members)
    sides = [[call.sent_splits for call in calls], [call.received_splits for call in calls]]
    sums = [np.sum(side, axis=0, dtype=float) for side in sides if {*map(len, side)} == {size}]
    if not sums and len(calls) == size and all(call.elements for call in calls):
        sums = [np.array([call.elements for call in calls], dtype=float)]
    return max(sums, key=lambda one: one.max() / max(one.sum(), 1), default=None)
