"""One rank's events, sorted into the kinds that the analysis asks for."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from commbench.core.errors import InputError
from commbench.core.results import Floats
from commbench.jobs.intervals import as_intervals, union, without
from commbench.jobs.traces.events import Event

HOST, KERNEL, LAUNCH = "host", "kernel", "launch"
# Annotations appear on the device too, as gpu_user_annotation. Capitals are of torch 1.x.
_CATEGORIES = {
    **dict.fromkeys(("cpu_op", "user_annotation", "Operator"), HOST),
    **dict.fromkeys(("kernel", "Kernel"), KERNEL),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "Runtime"), LAUNCH),
}
_COMM_KERNEL = re.compile(r"(?:void )?(?:nccl|rccl|msccl)\w*Kernel", re.IGNORECASE)
_CPU_COMPUTE = ("aten::", "## Call CompiledFxGraph")
# On the CPU, these block inside other operators.
_CPU_WAITS = ("c10d::", "_c10d_functional::")
_MOST_US, _LONGEST_S = 1e20, 1e8
DATA_LOADER = "enumerate(DataLoader)#"


def by_rank(events: Iterable[Event]) -> dict[int | None, list[Event]]:
    """The events that count. The rank is None unless the file was merged from several ranks."""
    found: dict[int | None, list[Event]] = defaultdict(list)
    for event in events:
        if event.cat in _CATEGORIES and event.ph == "X":
            # NaN fails this test too.
            if not abs(event.ts) + abs(event.dur) < _MOST_US:
                raise InputError("the trace is damaged (an event's ts or dur is not a time)")
            if event.dur >= 0:
                found[event.args.rank].append(event)
            elif _COMM_KERNEL.match(event.name):
                # Without it, the ranks' other calls could not be matched.
                raise InputError("the trace is damaged (a collective has a negative duration)")
    return {rank: own for rank, own in found.items() if rank is not None} or found


class RankEvents:
    """Its times are seconds since the first event."""

    def __init__(self, events: Sequence[Event]) -> None:
        self.origin_us = min(event.ts for event in events)
        self.end_s = (max(event.ts + event.dur for event in events) - self.origin_us) / 1e6
        if self.end_s > _LONGEST_S:
            raise InputError("the trace is damaged (its events span years)")
        self._host: dict[str, list[Event]] = defaultdict(list)
        self.kernels: list[Event] = []
        self._launches: dict[int | None, Event] = {}
        for event in events:
            kind = _CATEGORIES[event.cat]
            if kind == HOST:
                self._host[event.name].append(event)
            elif kind == KERNEL:
                self.kernels.append(event)
            elif event.args.correlation is not None:
                self._launches[event.args.correlation] = event
        self.kernels.sort(key=_start)
        names = set(filter(_COMM_KERNEL.match, {kernel.name for kernel in self.kernels}))
        self.comm_kernels = [kernel for kernel in self.kernels if kernel.name in names]
        self.compute_kernels = [kernel for kernel in self.kernels if kernel.name not in names]

    @property
    def has_host_events(self) -> bool:
        return bool(self._host)

    @property
    def has_launches(self) -> bool:
        return bool(self._launches)

    def named(self, *prefixes: str) -> list[Event]:
        """The host's events whose names start so, in order."""
        names = (name for name in self._host if name.startswith(prefixes))
        return sorted((event for name in names for event in self._host[name]), key=_start)

    def launch_of(self, kernel: Event) -> Event | None:
        return self._launches.get(kernel.args.correlation)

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
    def compute(self) -> Floats:
        if self.kernels:
            return union(self.spans(self.compute_kernels))
        # Gloo's threads call operators too. Sends and receives are recorded on the caller's thread.
        collectives = (one for one in self.named("gloo:") if not re.search("send|recv", one.name))
        of_gloo = {event.tid for event in collectives} - {op.tid for op in self.named("c10d::")}
        operators = (event for event in self.named(*_CPU_COMPUTE) if event.tid not in of_gloo)
        waits = self.spans(self.named(*_CPU_WAITS))
        return without(self.spans(operators), union(waits, self.loading))

    def finished_s(self, host_s: Floats, kernels: Sequence[Event]) -> Floats:
        """When the host has reached each time, and those of `kernels` launched by then are done."""
        launched_s = self.spans(self.launch_of(one) or one for one in kernels)[:, 0]
        order = np.argsort(launched_s)
        done_s = np.r_[0, np.maximum.accumulate(self.spans(kernels)[order, 1])]
        return np.asarray(np.maximum(host_s, done_s[np.searchsorted(launched_s[order], host_s)]))


def _start(event: Event) -> float:
    return event.ts
