"""What a benchmark hands to the timing loop. A benchmark never times, prints or saves."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

from commbench.core.case import Facts


@dataclass(frozen=True, eq=False)
class Action:
    """Something that all ranks do together, and that can be timed."""

    run: Callable[..., object]
    # Done before each timed call, outside the time.
    prepare: Callable[[], None] | None = None
    # Calls a sample, with no barrier between them.
    repeats: int = 1
    # Whether `run` takes the call's Marks. A collective does without: a wrapper would cost time.
    marked: bool = True
    # Entered before each timed call and left after it, outside the time.
    within: Callable[[], AbstractContextManager[None]] = nullcontext


@dataclass(frozen=True)
class Workload:
    """One case, ready to run."""

    full: Action
    # Returns what is wrong on this rank, if anything. Called once all timing is over.
    verify: Callable[[], str | None]
    # For overlap: the same work with communication off, and the same transfers with no work.
    # Cases may share one `compute_only`; neighbours in a round then share its sample too.
    compute_only: Action | None = None
    comm_only: Action | None = None
    # Timed a few times after the rounds, under the name of their samples.
    extras: Mapping[str, Action] = field(default_factory=dict)
    # Adds measuring hooks for good, so it is called after the rounds.
    instrument: Callable[[], Action] | None = None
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

    def connect(self, progress: Callable[[float], None]) -> None:
        """Set-up that needs the other ranks. Runs before an emulated link is rate-limited."""

    def build(self, stopwatch: Stopwatch) -> list[Workload]:
        """One workload per case. Runs on the cases' link."""
        raise NotImplementedError
