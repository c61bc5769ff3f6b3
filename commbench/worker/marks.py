"""The marks that a workload leaves on the clock during a timed call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from commbench.worker.device import Device


class Marks:
    """Lets a workload name the parts of one timed call, without seeing any time."""

    def __init__(self, clock: Device) -> None:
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
        """Names with start and end, in seconds from the call's start. Synchronize first."""
        since = self._clock.seconds
        return [(name, since(self.start, a), since(self.start, b)) for name, a, b in self._spans]
