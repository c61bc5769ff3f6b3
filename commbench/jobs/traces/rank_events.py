"""One rank's events, sorted into the kinds that the analysis asks for."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from operator import attrgetter

import numpy as np

from commbench.core.errors import InputError
from commbench.core.grouping import group_by
from commbench.core.results import Floats
from commbench.jobs.intervals import as_intervals, union, without
from commbench.jobs.traces.events import HOST, KERNEL, LAUNCH, Event
from commbench.jobs.traces.known_kernels import NCCL

CPU_COMPUTE = ("aten::", "## Call CompiledFxGraph")
# On the CPU, these block inside other operators.
_CPU_WAITS = ("c10d::", "_c10d_functional::")
_MOST_US, _LONGEST_S = 1e20, 1e8
DATA_LOADER = "enumerate(DataLoader)#"
_start = attrgetter("ts")


def by_rank(events: Iterable[Event]) -> dict[int | None, list[Event]]:
    """The events that count. The rank is None unless the file was merged from several ranks."""
    found: dict[int | None, list[Event]] = defaultdict(list)
    for event in events:
        if event.cat:
            # NaN fails this test too.
            if not abs(event.ts) + abs(event.dur) < _MOST_US:
                raise InputError("the trace is damaged (an event's ts or dur is not a time)")
            if event.dur >= 0:
                found[event.args.rank].append(event)
            elif NCCL.matches(event.name):
                # Without it, the ranks' other calls could not be matched.
                raise InputError("the trace is damaged (a collective has a negative duration)")
    return {rank: own for rank, own in found.items() if rank is not None} or found


class RankEvents:
    """Its times are seconds since the first event."""

    def __init__(self, events: Sequence[Event]) -> None:
        self.origin_us: float = min(map(_start, events))
        self.end_s = (max(event.ts + event.dur for event in events) - self.origin_us) / 1e6
        if self.end_s > _LONGEST_S:
            raise InputError("the trace is damaged (its events span years)")
        self._host: dict[str, list[Event]] = defaultdict(list)
        self.kernels: list[Event] = []
        self.copies: list[Event] = []
        # The calls of CUDA's API, by the id that they share with what they launched.
        self.launches: dict[int | None, Event] = {}
        for event in events:
            if event.cat == HOST:
                self._host[event.name].append(event)
            elif event.cat != LAUNCH:
                (self.kernels if event.cat == KERNEL else self.copies).append(event)
            elif event.correlation is not None:
                self.launches[event.correlation] = event
        self.kernels.sort(key=_start)

    @property
    def has_host_events(self) -> bool:
        return bool(self._host)

    def named(self, *prefixes: str) -> list[Event]:
        """The host's events whose names start so, in order."""
        return self._with_names(name for name in self._host if name.startswith(prefixes))

    def matching(self, pattern: re.Pattern[str]) -> list[Event]:
        return self._with_names(filter(pattern.search, self._host))

    def _with_names(self, names: Iterable[str]) -> list[Event]:
        return sorted((event for name in names for event in self._host[name]), key=_start)

    def seconds(self, event: Event) -> float:
        return (event.ts - self.origin_us) / 1e6

    def spans(self, events: Iterable[Event]) -> Floats:
        starts, lengths = as_intervals((event.ts, event.dur) for event in events).T
        starts = starts - self.origin_us
        return np.column_stack([starts / 1e6, (starts + lengths) / 1e6])

    @cached_property
    def loading(self) -> Floats:
        return union(self.spans(self.named(DATA_LOADER)))

    @cached_property
    def cpu_compute(self) -> Floats:
        # Gloo's threads call operators too. Sends and receives are recorded on the caller's thread.
        collectives = (one for one in self.named("gloo:") if not re.search("send|recv", one.name))
        of_gloo = {event.tid for event in collectives} - {op.tid for op in self.named("c10d::")}
        operators = (event for event in self.named(*CPU_COMPUTE) if event.tid not in of_gloo)
        waits = self.spans(self.named(*_CPU_WAITS))
        return without(self.spans(operators), union(waits, self.loading))


def enclosing(inner: Sequence[Event | None], outer: Sequence[Event]) -> list[list[Event]]:
    """For each of `inner`, those of `outer` that were open on its thread, the innermost first."""
    found: list[list[Event]] = [[] for _ in inner]
    waiting = group_by(sorted(outer, key=lambda one: (-one.ts, one.dur)), attrgetter("tid"))
    opened: dict[object, list[Event]] = defaultdict(list)
    places = sorted((one.ts, index, one.tid) for index, one in enumerate(inner) if one)
    for ts, index, thread in places:
        later, stack = waiting.get(thread, []), opened[thread]
        while later and later[-1].ts <= ts:
            stack.append(later.pop())
        stack[:] = (one for one in stack if ts <= one.ts + one.dur)
        found[index] = stack[::-1]
    return found
