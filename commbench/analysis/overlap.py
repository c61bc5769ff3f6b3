"""Overlap, from paired rounds and from the timelines of instrumented steps."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from commbench.core.results import TRANSFER_SPAN, Floats, Span

# A wider interval cannot distinguish 25% overlap from 75%.
WIDE_OVERLAP_INTERVAL = 0.5


def slowest(samples: Mapping[str, Floats], name: str) -> Floats:
    """The maximum over the ranks, for each round."""
    return np.asarray(samples[name].max(axis=0))


def exposed_by_round(samples: Mapping[str, Floats]) -> Floats:
    return slowest(samples, "time_s") - slowest(samples, "compute_s")


def overlap_by_round(samples: Mapping[str, Floats]) -> Floats:
    return 1 - exposed_by_round(samples) / slowest(samples, "comm_s")


def timeline_overlap(timelines: Iterable[Sequence[Span]]) -> float | None:
    """The fraction of transfer time during which gradients were still being computed."""
    shares = [
        _covered_s(step.transfers, step.tail_s[0]) / total_s
        for ranks in step_timelines(timelines)
        for step in ranks
        if (total_s := _covered_s(step.transfers, np.inf))
    ]
    return float(np.median(shares)) if shares else None


def _covered_s(spans: Sequence[Span], until_s: float) -> float:
    """The length of the spans' union, up to `until_s`."""
    covered_s = reached_s = 0.0
    for span in sorted(spans, key=lambda span: span.start_s):
        end_s = min(span.end_s, until_s)
        covered_s += max(end_s - max(span.start_s, reached_s), 0.0)
        reached_s = max(reached_s, end_s)
    return covered_s


@dataclass(frozen=True)
class StepTimeline:
    """One step on one rank."""

    rank: int
    phases: tuple[Span, ...]
    # One per bucket, in the order in which they were sent.
    transfers: tuple[Span, ...]

    @property
    def end_s(self) -> float:
        return max(span.end_s for span in (*self.phases, *self.transfers))

    @property
    def tail_s(self) -> tuple[float, float]:
        """From the start of the last bucket's transfer to the end of the backward pass."""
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
    """That step on its slowest rank, if DDP sent buckets in it."""
    sending = (rank for rank in typical_ranks(timelines) if rank.transfers)
    return max(sending, key=lambda one: one.end_s, default=None)
