"""When the kernels and copies of one rank were launched, and when they ran."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from commbench.core.results import Floats
from commbench.jobs.traces.events import Event
from commbench.jobs.traces.rank_events import RankEvents


@dataclass(frozen=True, eq=False)
class GpuWork:
    """Each member has an entry for each kernel."""

    events: Sequence[Event]
    launches: Sequence[Event | None]
    spans: Floats
    # Minus infinity for what was launched before the trace began.
    launched_s: Floats
    # From then on, only the GPU can delay it.
    ready_s: Floats

    @property
    def queued(self) -> Floats:
        """The intervals between launch and start."""
        return np.column_stack([self.ready_s, self.spans[:, 0]])[self.ready_s < self.spans[:, 0]]

    def split_by(self, names: Container[str]) -> tuple["GpuWork", "GpuWork"]:
        """The kernels with those names, and the others."""
        is_named = np.array([one.name in names for one in self.events], dtype=bool)
        return self._only(is_named), self._only(~is_named)

    def _only(self, mask: np.ndarray) -> "GpuWork":
        events, launches = list(compress(self.events, mask)), list(compress(self.launches, mask))
        return GpuWork(
            events, launches, self.spans[mask], self.launched_s[mask], self.ready_s[mask]
        )

    @cached_property
    def _done_by_launch(self) -> tuple[Floats, Floats]:
        order = np.argsort(self.launched_s)
        return self.launched_s[order], np.r_[-np.inf, np.maximum.accumulate(self.spans[order, 1])]

    def done_s(self, host_s: Floats) -> Floats:
        """When all that was launched before each time had finished."""
        launched_s, done_s = self._done_by_launch
        return np.asarray(done_s[np.searchsorted(launched_s, host_s)])

    def finished_s(self, host_s: Floats) -> Floats:
        """When the host has reached each time, and all that it launched by then is done."""
        return np.asarray(np.maximum(host_s, self.done_s(host_s)))


def gpu_work(rank: RankEvents, events: Sequence[Event]) -> GpuWork:
    spans, launches = rank.spans(events), [rank.launches.get(one.correlation) for one in events]
    launched_s, ready_s = rank.spans(a or b for a, b in zip(launches, events, strict=True)).T
    is_lost = np.array([one is None for one in launches], dtype=bool)
    if is_lost.any() and not is_lost.all():
        # Ids rise with each call of the API, so a lost launch follows that of the id below it.
        ids = np.array([one.correlation or np.inf for one in events], dtype=float)
        known = np.flatnonzero(~is_lost)[np.argsort(ids[~is_lost])]
        is_placed = is_lost & (ids < ids[known[-1]])
        places = np.searchsorted(ids[known], ids[is_placed])
        launched_s[is_placed] = np.r_[-np.inf, launched_s[known]][places]
    return GpuWork(events, launches, spans, launched_s, np.where(is_lost, spans[:, 0], ready_s))
