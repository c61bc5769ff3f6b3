"""Finds where one rank's steps begin and end."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from commbench.core.errors import InputError
from commbench.core.results import Floats
from commbench.jobs.record import Gap
from commbench.jobs.traces.events import Event
from commbench.jobs.traces.gpu_work import GpuWork
from commbench.jobs.traces.rank_events import RankEvents

BACKWARD, OPTIMIZER = "autograd::engine::evaluate_function", "Optimizer.step#"
PREFILL, DECODE, MIXED = "prefill", "decode", "mixed"
_STEP_MARK = "ProfilerStep#"
# vLLM counts the requests in prefill and in decode. SGLang names the batch's mode.
_VLLM_MARK = r"execute_(?:\d+_)?(?:context|new)_(\d+)\S*?_(?:generation|cached)_(\d+)"
_SERVER_MARK = re.compile(rf"^(?:{_VLLM_MARK}|step\[(\w+))")
_SGLANG_KINDS = {"EXTEND": PREFILL, "SPLIT_PREFILL": PREFILL, "MIXED": MIXED, "IDLE": None}
# These operators always launch a kernel.
_NEEDS_GPU = re.compile(r"^aten::(?:mm|addmm|bmm|cudnn_)|^triton_|^nccl:")
# A profiler that stops right after its step() leaves a last step this much shorter than the rest.
STUB_SHARE = 0.05
# In a trace of one step, idle ends up to this fraction are the profiler's own start and stop.
MARGIN_SHARE = 0.1
# A profiler that stops loses the last few kernels. A step that lacks more than this is cut off.
LOST_SHARE = 0.1
# A server that pauses for so many steps is waiting for requests.
IDLE_STEPS = 3
# Times are stored in whole nanoseconds.
LEAST_STEP_S = 2e-9


@dataclass(frozen=True)
class Steps:
    # A step has the work that the host launched between two of these times.
    host_edges_s: Floats
    # A step ends when the host has left it and the device has finished its work.
    windows: Floats
    # The names of the marks. Empty if the trace has none.
    marks: Sequence[str]
    gaps: tuple[Gap, ...]

    def indices_at(self, host_s: Floats) -> np.ndarray:
        """-1 outside of all steps."""
        indices = np.searchsorted(self.host_edges_s, host_s, "right") - 1
        return np.where(indices < len(self.windows), indices, -1)

    @property
    def first_number(self) -> int | None:
        found = re.fullmatch(f"{_STEP_MARK}([0-9]{{1,15}})", self.marks[0]) if self.marks else None
        return int(found[1]) if found else None

    @property
    def kinds(self) -> list[str | None]:
        """Empty unless the job is an inference server. None is a step with no request."""
        return [_kind(found) for found in map(_SERVER_MARK.match, self.marks) if found]


def _kind(mark: re.Match[str]) -> str | None:
    if mark[3]:
        return _SGLANG_KINDS.get(mark[3], DECODE)
    prefills, decodes = (count.strip("0") for count in mark.groups()[:2])
    return MIXED if prefills and decodes else PREFILL if prefills else DECODE if decodes else None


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


def find_steps(events: RankEvents, gpu: GpuWork) -> Steps:
    of_server = _with_kernels(events.matching(_SERVER_MARK), events, gpu)
    marks = of_server or events.named(_STEP_MARK)
    if len({mark.pid for mark in marks}) > 1:
        raise InputError("it merges several processes, but its events have no args.rank")
    gaps, end_s = list[Gap](), np.inf
    if marks:
        spans = events.spans(marks)
        lengths_s = np.diff(spans)[:, 0]
        is_stub = len(spans) > 1 and lengths_s[-1] < STUB_SHARE * np.median(lengths_s[:-1])
        if is_stub and not of_server:
            spans, end_s = spans[:-1], spans[-1, 0]
    elif len(ends_s := _optimizer_ends_s(events)):
        spans, end_s = np.column_stack([np.r_[0, ends_s[:-1]], ends_s]), ends_s[-1]
        gaps.append("step-marks")
    else:
        spans = np.array([[0, events.end_s]])
        gaps.append("steps")
    edges_s = np.r_[spans[:, 0], end_s]
    if (whole := _steps_with_gpu_events(events, gpu, edges_s)) is not None:
        gaps.append("gpu-events-end" if whole else "partial-step")
        spans, edges_s = spans[: max(whole, 1)], edges_s[: max(whole, 1) + 1]
    # Without marks, or with a step that was cut off, only the GPU shows the trace's extent.
    margin_share = MARGIN_SHARE if marks and whole != 0 else 1.0
    windows = _windows(spans, edges_s, gpu, margin_share, bool(of_server))
    if not (np.diff(windows) > LEAST_STEP_S).all():
        raise InputError("the trace is damaged (a step takes no time)")
    return Steps(edges_s, windows, [mark.name for mark in marks[: len(spans)]], tuple(gaps))


def _with_kernels(marks: list[Event], events: RankEvents, gpu: GpuWork) -> list[Event]:
    """A server also marks the turns of its loop in which it has nothing to run."""
    if not gpu.events:
        return marks
    counts = np.diff(np.searchsorted(np.sort(gpu.launched_s), events.spans(marks)))
    return [mark for mark, count in zip(marks, counts, strict=True) if count]


def _windows(
    host: Floats, edges_s: Floats, gpu: GpuWork, margin_share: float, is_server: bool
) -> Floats:
    left_s = host[:, 1] if is_server else np.r_[host[1:, 0], host[-1, 1]]
    ends_s = np.maximum.accumulate(np.maximum(left_s, gpu.done_s(edges_s[1:])))
    first_s, last_s = gpu.finished_s(host[0, :1])[0], gpu.done_s(edges_s[-1:])[0]
    windows = np.column_stack([np.r_[first_s if first_s < ends_s[0] else 0, ends_s[:-1]], ends_s])
    if is_server:
        typical_s = np.median(ends_s - np.maximum(windows[:, 0], host[:, 0]))
        is_after_pause = host[:, 0] - windows[:, 0] > IDLE_STEPS * typical_s
        windows[is_after_pause, 0] = host[is_after_pause, 0]
    own_s = gpu.spans[(gpu.launched_s >= edges_s[0]) & (gpu.launched_s < edges_s[1]), 0]
    if len(own_s) and (len(windows) == 1 or margin_share == 1):
        margin_s = margin_share * (windows[0, 1] - windows[0, 0])
        if 0 < own_s.min() - windows[0, 0] <= margin_s:
            windows[0, 0] = own_s.min()
        if len(windows) == 1 and windows[0, 1] - last_s <= margin_s and last_s > windows[0, 0]:
            windows[0, 1] = last_s
    return windows


def _steps_with_gpu_events(events: RankEvents, gpu: GpuWork, edges_s: Floats) -> int | None:
    """None unless the host went on launching kernels after the last that was recorded."""
    if not any(gpu.launches):
        return None
    launches = [one for one in events.launches.values() if "LaunchKernel" in one.name]
    needing_s = np.sort(events.spans([*events.matching(_NEEDS_GPU), *launches])[:, 0])
    launched_s = np.r_[-np.inf, np.sort(gpu.launched_s)]
    last_s = launched_s[np.searchsorted(launched_s, edges_s[1:]) - 1]
    # For each step, how many of those follow its last recorded launch.
    missed = np.searchsorted(needing_s, edges_s[1:]) - np.searchsorted(needing_s, last_s, "right")
    whole = int(np.searchsorted(last_s, last_s[-1]))
    per_step = np.median(np.diff(np.searchsorted(needing_s, edges_s)))
    is_cut = missed > missed[:whole].max(initial=0) + max(LOST_SHARE * per_step, 1)
    return int(is_cut.argmax()) if is_cut.any() else None


def _optimizer_ends_s(events: RankEvents) -> Floats:
    """A step can have several optimizers. The last before the next backward pass ends it."""
    ends_s = np.sort(events.spans(events.named(OPTIMIZER))[:, 1])
    passes = np.searchsorted(events.spans(events.named(BACKWARD))[:, 0], ends_s)
    return np.asarray(ends_s[np.diff(passes, append=-1) != 0])
