"""Runs commbench's profiler, and notices the script's own. PyTorch allows one at a time."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import time
import warnings
from collections.abc import Iterator
from typing import Any, Callable
from weakref import WeakSet

import torch

from .calls import mark
from .device import JobDevice, skip_graph_setup_while
from .rank import JobError

OTHER_PROFILER = (
    "The script runs its own profiler, and PyTorch allows only one. Turn that off, or give its "
    "traces to commbench import."
)
GLOO_FINISH_S = 0.1
_others: WeakSet[Any] = WeakSet()
_ours: torch.profiler.profile | None = None


class _Profiler(torch.profiler.profile):
    def stop_trace(self) -> None:
        # Gloo's threads end their events only after they wake the caller. The last step has ended.
        time.sleep(GLOO_FINISH_S)
        super().stop_trace()


def is_ours_running() -> bool:
    return _ours is not None


def watch_others(before_start: Callable[[], None]) -> None:
    def watch(kind: Any, starting: str) -> None:
        start, stop = getattr(kind, starting), kind.__exit__

        @functools.wraps(start)
        def watched_start(self: Any) -> Any:
            if self.enabled and self is not getattr(_ours, "profiler", None):
                before_start()
                _others.add(self)
            return start(self)

        @functools.wraps(stop)
        def watched_stop(self: Any, *error: Any) -> Any:
            _others.discard(self)
            return stop(self, *error)

        setattr(kind, starting, watched_start)
        kind.__exit__ = watched_stop

    watch(torch.autograd.profiler.profile, "_prepare_trace")
    watch(torch.autograd.profiler.emit_nvtx, "__enter__")
    watch(torch.autograd.profiler.emit_itt, "__enter__")
    skip_graph_setup_while(is_ours_running)


@contextlib.contextmanager
def running(
    device: JobDevice, warmup: int, steps: int, has_shapes: bool
) -> Iterator[torch.profiler.profile]:
    global _ours
    if _others or torch.autograd._profiler_enabled():  # type: ignore[attr-defined]
        raise JobError(OTHER_PROFILER)
    # Otherwise every rank logs the profiler's start and stop.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    try:
        # They are about the schedule, which the user did not write.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            schedule = torch.profiler.schedule(wait=0, warmup=warmup, active=steps, repeat=1)
            _ours = _Profiler(
                activities=device.activities, schedule=schedule, record_shapes=has_shapes
            )
            _ours.start()
        try:
            with _marking_collections():
                yield _ours
        finally:
            _ours.stop()
    finally:
        _ours = None


@contextlib.contextmanager
def _marking_collections() -> Iterator[None]:
    """The profiler does not see Python's garbage collector. The youngest generation is quick."""
    under_way = contextlib.ExitStack()

    def on_collection(phase: str, info: dict[str, int]) -> None:
        if phase == "stop":
            under_way.close()
        elif info["generation"]:
            under_way.enter_context(mark("garbage collection"))

    gc.callbacks.append(callback := torch.compiler.disable(on_collection))
    try:
        yield
    finally:
        gc.callbacks.remove(callback)
