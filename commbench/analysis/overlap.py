"""Overlap, from paired rounds and from the timelines of instrumented steps."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from commbench.analysis.statistics import Estimate, median_among
from commbench.core.results import TRANSFER_SPAN, CaseResult, Floats, Span

# A wider interval cannot distinguish 25% overlap from 75%.
WIDE_OVERLAP_INTERVAL = 0.5


def slowest(samples: Mapping[str, Floats], name: str) -> Floats:
    """The maximum over the ranks, for each round."""
    return np.asarray(samples[name].max(axis=0))


def exposed_by_round(samples: Mapping[str, Floats]) -> Floats:
    return slowest(samples, "time_s") - slowest(samples, "compute_s")


def overlap_by_round(samples: Mapping[str, Floats]) -> Floats:
    return 1 - exposed_by_round(samples) / slowest(samples, "comm_s")


def exposed_time(result: CaseResult, timed_with: Sequence[CaseResult]) -> Estimate:
    own, *others = (exposed_by_round(one.samples) for one in (result, *timed_with))
    return median_among(own, others)


def overlap_of(result: CaseResult, timed_with: Sequence[CaseResult]) -> Estimate:
    """Cases share their noise in seconds, so each is brought to this one's transfer time."""

    def comm_s(one: CaseResult) -> float:
        return float(np.median(slowest(one.samples, "comm_s")))

    others = [overlap_by_round(one.samples) * comm_s(one) / comm_s(result) for one in timed_with]
    return median_among(overlap_by_round(result.samples), others)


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


def stretched(step: StepTimeline, phases_s: Mapping[str, float], total_s: float) -> StepTimeline:
    """The step with its phases in the proportions of `phases_s`, and `total_s` long.

    One instrumented step can be far from the median, and would then contradict the table.
    """
    own_s: dict[str, float] = defaultdict(float)
    for span in step.phases:
        own_s[span.name] += span.end_s - span.start_s
    factors = {name: phases_s.get(name, s) / s if s else 1.0 for name, s in own_s.items()}
    ends_s = np.array([0, *(span.end_s for span in step.phases)])
    new_ends_s = np.cumsum([0, *(np.diff(ends_s) * [factors[s.name] for s in step.phases])])
    new_ends_s *= total_s / new_ends_s[-1]

    def moved(span: Span) -> Span:
        start_s, end_s = np.interp([span.start_s, span.end_s], ends_s, new_ends_s)
        return replace(span, start_s=float(start_s), end_s=float(end_s))

    return StepTimeline(
        step.rank, tuple(map(moved, step.phases)), tuple(map(moved, step.transfers))
    )


def typical_step(timelines: Iterable[Sequence[Span]]) -> StepTimeline | None:
    """That step on its slowest rank, if DDP sent buckets in it."""
    sending = (rank for rank in typical_ranks(timelines) if rank.transfers)
    return max(sending, key=lambda one: one.end_s, default=None)
