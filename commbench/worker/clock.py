"""Clocks for the two kinds of device, and the marks that a workload leaves on them."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, Protocol

import torch


class Clock(Protocol):
    def now(self) -> Any: ...

    def drain(self) -> None:
        """Wait until the device has done all that was asked of it."""

    def seconds(self, start: Any, end: Any) -> float: ...


class HostClock:
    # The built-in itself: a method around it would be part of every sample.
    now = staticmethod(time.perf_counter_ns)

    def drain(self) -> None:
        pass

    def seconds(self, start: int, end: int) -> float:
        return (end - start) / 1e9


class CudaClock:
    """Events on the current stream: the host runs ahead of the GPU, so its clock would lie."""

    def now(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def drain(self) -> None:
        torch.cuda.synchronize()

    def seconds(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float:
        return float(start.elapsed_time(end)) / 1e3


def clock_for(device: torch.device) -> Clock:
    return CudaClock() if device.type == "cuda" else HostClock()


class Marks:
    """Lets a workload name the parts of one timed call, without seeing any time."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._spans: list[tuple[str, Any, Any]] = []
        # Set by the timing loop, as the last thing before the call.
        self.start: Any = None
        self._phase_end: Any = None

    def end_phase(self, name: str) -> None:
        now = self._clock.now()
        start = self.start if self._phase_end is None else self._phase_end
        self._spans.append((name, start, now))
        self._phase_end = now

    def begin(self, name: str) -> Callable[[], None]:
        """Open a span that runs beside the phases. Any thread may call the result to close it."""
        start = self._clock.now()
        return lambda: self._spans.append((name, start, self._clock.now()))

    def spans(self) -> list[tuple[str, float, float]]:
        """Names with start and end, in seconds from the call's start. Drain the clock first."""
        since = self._clock.seconds
        return [(name, since(self.start, a), since(self.start, b)) for name, a, b in self._spans]
