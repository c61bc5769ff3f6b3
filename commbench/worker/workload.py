"""What a benchmark gives to the timing loop. A benchmark never times, prints or saves."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from commbench.core.case import Facts
from commbench.worker.device import Device


class Marks:
    """Lets a workload mark the phases of one timed call, without reading the clock itself."""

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
        """Opens a span that overlaps the phases. Any thread may call the result to close it."""
        start = self._clock.now()
        return lambda: self._spans.append((name, start, self._clock.now()))

    def spans(self) -> list[tuple[str, float, float]]:
        """Names with start and end, in seconds from the call's start. Synchronize first."""
        since = self._clock.seconds
        return [(name, since(self.start, a), since(self.start, b)) for name, a, b in self._spans]


@dataclass(frozen=True, eq=False)
class Action:
    """Something that all ranks do together, and that can be timed."""

    run: Callable[..., object]
    # Runs before each timed call, and is not timed.
    prepare: Callable[[], None] | None = None
    # Calls per sample, with no barrier between them.
    repeats: int = 1
    # Whether `run` takes the call's Marks. Collectives do not, because a wrapper adds overhead.
    marked: bool = True
    # A context around each timed call. Entering and leaving it are not timed.
    within: Callable[[], AbstractContextManager[None]] = nullcontext


@dataclass(frozen=True)
class Workload:
    """One case, ready to run."""

    full: Action
    # Returns what is wrong on this rank, if anything. Called once all timing is over.
    verify: Callable[[], str | None]
    # For overlap: the same work with communication off, and the same transfers with no compute.
    # Cases may share one `compute_only`; adjacent cases in a round then share its sample too.
    compute_only: Action | None = None
    comm_only: Action | None = None
    # Timed a few times after the rounds, under the name of their samples.
    extras: Mapping[str, Action] = field(default_factory=dict)
    # The full action with spans for its timeline. These add overhead, so it is timed separately.
    instrumented: Action | None = None
    facts: Facts = field(default_factory=Facts)


# Gives an action's typical time, the same on every rank.
Stopwatch = Callable[[Action], float]


class Workloads:
    """Builds the workloads of one group of cases.

    The constructor allocates, and must not communicate: if it runs out of memory on one rank,
    all ranks can then still agree to skip the group.
    """

    # Whether ranks wait for each other from the start of a call, so that a late one is a straggler.
    tracks_arrival = False

    def switch_to(self, cases: Sequence[Any]) -> bool:
        """Whether it can run the same sweep on another link, without being built again."""
        return False

    def connect(self, progress: Callable[[float], None]) -> None:
        """Setup that needs the other ranks. Runs before an emulated link is rate-limited."""

    def build(self, stopwatch: Stopwatch) -> list[Workload]:
        """One workload per case. Runs on the cases' link."""
        raise NotImplementedError
