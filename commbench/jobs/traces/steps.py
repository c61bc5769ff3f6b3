"""Finds where one rank's training steps begin and end."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from commbench.core.errors import InputError
from commbench.core.results import Floats
from commbench.jobs.record import Gap
from commbench.jobs.traces.events import Event
from commbench.jobs.traces.rank_events import RankEvents

BACKWARD = "autograd::engine::evaluate_function"
_STEP_MARK = "ProfilerStep#"
# A profiler that stops right after its step() leaves a last step this much shorter than the rest.
STUB_SHARE = 0.05
# Times are stored in whole nanoseconds.
LEAST_STEP_S = 2e-9


@dataclass(frozen=True)
class Steps:
    # When the host began each.
    host_starts_s: Floats
    # A step ends when the host has left it and the device has finished its work.
    windows: Floats
    # The profiler's number of the first.
    first_number: str | None
    gap: Gap | None

    def index_at(self, host_s: float) -> int:
        return max(int(np.searchsorted(self.host_starts_s, host_s, "right")) - 1, 0)


def of_whole_steps(recorded: Sequence[Event]) -> RankEvents:
    """Leaves out the last step if the profiler stopped before Gloo's thread had ended an event.

    In torch 2.4, such an event has neither a duration nor sizes.
    """
    events = RankEvents(recorded)
    marks = events.named(_STEP_MARK)
    unfinished = [call.ts for call in events.named("gloo:") if not call.dur]
    if marks and unfinished and marks[0].ts < marks[-1].ts <= unfinished[-1]:
        return RankEvents([event for event in recorded if event.ts < marks[-1].ts])
    return events


def find_steps(events: RankEvents) -> Steps:
    marks = events.named(_STEP_MARK)
    if len({mark.pid for mark in marks}) > 1:
        raise InputError("it merges several processes, but its events have no args.rank")
    gap: Gap | None = None
    if marks:
        spans = events.spans(marks)
        lengths_s = np.diff(spans)[:, 0]
        if len(spans) > 1 and lengths_s[-1] < STUB_SHARE * np.median(lengths_s[:-1]):
            spans = spans[:-1]
        edges_s = np.r_[spans[:, 0], spans[-1, 1]]
    elif len(ends_s := _optimizer_ends_s(events)):
        edges_s, gap = np.r_[0, ends_s], "step-marks"
    else:
        edges_s, gap = np.array([0, events.end_s]), "steps"
    done_s = events.finished_s(edges_s, events.kernels)
    if marks:
        # The profiler records nothing outside its steps but kernels that the host ran ahead of.
        busy = events.spans(events.kernels)
        done_s[0] = np.min(busy[:, 0], initial=edges_s[0])
        done_s[-1] = np.max(busy[:, 1], initial=done_s[-1])
    windows = np.column_stack([done_s[:-1], done_s[1:]])
    if not (np.diff(windows) > LEAST_STEP_S).all():
        raise InputError("the trace is damaged (a step takes no time)")
    return Steps(edges_s[:-1], windows, marks[0].name if marks else None, gap)


def _optimizer_ends_s(events: RankEvents) -> Floats:
    """A step can have several optimizers. The last before the next backward pass ends it."""
    ends_s = np.sort(events.spans(events.named("Optimizer.step#"))[:, 1])
    passes = np.searchsorted(events.spans(events.named(BACKWARD))[:, 0], ends_s)
    return np.asarray(ends_s[np.diff(passes, append=-1) != 0])
