"""Events that wait for each other, as a directed graph with a delay on each edge."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from commbench.core.results import Floats

Indices = np.ndarray


@dataclass(frozen=True, eq=False)
class _Level:
    """The edges into events whose predecessors are all in earlier levels."""

    sources: Indices
    delays: Indices
    targets: Indices
    # Where each target's edges begin.
    firsts: Indices


class EventGraph:
    def __init__(self, count: int, edges: Indices) -> None:
        """An edge is a row of its source, its target, and the index of its delay."""
        depths = _depths(count, edges)
        self._count, self.has_cycle = count, bool((depths < 0).any())
        sources, targets, delays = edges[np.lexsort((edges[:, 1], depths[edges[:, 1]]))].T
        is_first = np.diff(targets, prepend=-1) != 0
        bounds = np.flatnonzero(np.diff(depths[targets], prepend=-2, append=-2))
        self._levels = [
            _Level(sources[a:b], delays[a:b], targets[a:b][firsts], firsts)
            for a, b in pairwise(bounds.tolist())
            for firsts in [np.flatnonzero(is_first[a:b])]
        ]

    def times_s(self, delays_s: Floats) -> Floats:
        """The earliest time of each event, with a column for each column of delays."""
        times_s = np.zeros((self._count, delays_s.shape[1]))
        for level in self._levels:
            arrivals_s = times_s[level.sources] + delays_s[level.delays]
            times_s[level.targets] = np.maximum.reduceat(arrivals_s, level.firsts)
        return times_s


def _depths(count: int, edges: Indices) -> Indices:
    """The longest chain of edges before each event. It is -1 in and after a cycle."""
    by_source = edges[np.argsort(edges[:, 0])]
    bounds = np.searchsorted(by_source[:, 0], np.arange(count + 1)).tolist()
    targets, waiting = by_source[:, 1].tolist(), np.bincount(edges[:, 1], minlength=count).tolist()
    depths, depth = np.full(count, -1), 0
    level = [event for event, left in enumerate(waiting) if not left]
    while level:
        depths[level], following = depth, []
        for event in level:
            for target in targets[bounds[event] : bounds[event + 1]]:
                waiting[target] -= 1
                if not waiting[target]:
                    following.append(target)
        level, depth = following, depth + 1
    return depths
