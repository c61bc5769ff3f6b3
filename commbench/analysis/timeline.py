"""Sorts the spans of instrumented steps into phases, transfers and the exposed tail."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from commbench.core.results import TRANSFER_SPAN, Span


@dataclass(frozen=True)
class StepTimeline:
    """One step on one rank."""

    rank: int
    phases: tuple[Span, ...]
    # One a bucket, in the order in which they left.
    transfers: tuple[Span, ...]

    @property
    def end_s(self) -> float:
        return max(span.end_s for span in (*self.phases, *self.transfers))

    @property
    def tail_s(self) -> tuple[float, float]:
        """From the last gradient, when the last bucket leaves, to the end of the backward pass."""
        start_s = self.transfers[-1].start_s
        return start_s, max([start_s, *(s.end_s for s in self.phases if s.name == "backward")])


def step_timelines(timelines: Iterable[Sequence[Span]]) -> list[list[StepTimeline]]:
    """By step, and then by rank."""
    steps: dict[int, list[StepTimeline]] = defaultdict(list)
    for rank, spans in enumerate(timelines):
        for step in sorted({span.step for span in spans}):
            own = sorted((span for span in spans if span.step == step), key=lambda s: s.start_s)
            transfers = tuple(span for span in own if span.name == TRANSFER_SPAN)
            phases = tuple(span for span in own if span.name != TRANSFER_SPAN)
            steps[step].append(StepTimeline(rank, phases, transfers))
    return list(steps.values())


def typical_ranks(timelines: Iterable[Sequence[Span]]) -> list[StepTimeline]:
    """The step of median length, on every rank."""
    steps = sorted(step_timelines(timelines), key=lambda ranks: max(one.end_s for one in ranks))
    return steps[(len(steps) - 1) // 2] if steps else []


def typical_step(timelines: Iterable[Sequence[Span]]) -> StepTimeline | None:
    """That step as its slowest rank saw it, if DDP sent buckets in it."""
    sending = (rank for rank in typical_ranks(timelines) if rank.transfers)
    return max(sending, key=lambda one: one.end_s, default=None)
