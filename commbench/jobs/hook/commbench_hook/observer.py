"""Counts the script's optimizer steps, and advances commbench's task after each."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any, Callable

import torch

from . import holding, profilers, recording, tuning, wrappers
from .calls import mark
from .channel import FileChannel
from .device import gradient_scaler, is_capturing_graph
from .iterations import Iterations, is_in_backward
from .rank import JobError, Rank, Task
from .step_log import StepLog
from .watching import Watcher

# Writing a message at every step would slow the steps that are timed.
PROGRESS_EVERY_S = 1.0


class Observer:
    def __init__(self, channel: FileChannel) -> None:
        self._channel, self._stops_job = channel, not channel.settings["keep_running"]
        self._iterations = Iterations()
        self._steps = self._depth = 0
        self._has_updated = False
        self._reported_at = -PROGRESS_EVERY_S
        self._device = torch.device("cpu")
        self._rank: Rank | None = None
        self._task: Task | None = None
        # The process and thread of the first step. A profiler must stop where it started.
        self._owner: tuple[int, int] | None = None
        self._observes_backward = False
        self._step_log: StepLog | None = None
        self._watcher, self._is_counting = Watcher(channel.settings), True

    def install(self) -> None:
        # A public post hook would run inside the profiler's annotation of the optimizer's step.
        optimizer: Any = torch.optim.Optimizer
        annotate = optimizer.profile_hook_step
        optimizer.profile_hook_step = staticmethod(lambda step: self._observed(annotate(step)))
        scaler: Any = gradient_scaler()
        scaler.step = self._observed_scaler(scaler.step)
        profilers.watch_others(self._on_other_profiler)
        if self._channel.settings["task"] == "tune":
            wrappers.watch()
        else:
            wrappers.note_models()
        self._watcher.install()
        self._channel.send("imported")

    def _observed(self, step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def observed_step(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
            # One optimizer can wrap another.
            self._depth += 1
            self._has_updated = True
            try:
                result = step(optimizer, *args, **kwargs)
            finally:
                self._depth -= 1
            if self._is_counting and not self._depth:
                torch.compiler.disable(self._after_step)(optimizer)
            return result

        return observed_step

    def _observed_scaler(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """A gradient scaler does not call the optimizer if the gradients have overflowed."""

        @functools.wraps(step)
        def observed_step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            self._has_updated = False
            result = step(scaler, optimizer, *args, **kwargs)
            if self._is_counting and not (self._has_updated or self._depth):
                torch.compiler.disable(self._after_skipped_step)(optimizer)
            return result

        return observed_step

    def _after_skipped_step(self, optimizer: torch.optim.Optimizer) -> None:
        with self._guarded(), mark("skipped update"):
            pass
        self._after_step(optimizer)

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        """No error of commbench's may reach the script."""
        try:
            yield
        except JobError as error:
            self._end("refused", reason=str(error))
        except Exception:
            self._is_counting = False
            self._end("failed", traceback=traceback.format_exc())
        if self._channel.is_closed:
            self._close_task()

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        with self._guarded():
            if is_capturing_graph():
                return
            self._iterations.note_step(optimizer)
            self._watcher.note_step(self._iterations.count)
            if self._step_log:
                self._step_log.note(self._iterations.count)
            if self._channel.is_closed:
                return
            if not self._task:
                devices = (
                    one.device for group in optimizer.param_groups for one in group["params"]
                )
                self._device = next(devices, self._device)
            if is_in_backward():
                self._observe_backward()
            else:
                self._advance()

    def _observe_backward(self) -> None:
        """Starting or stopping a profiler inside the backward pass crashes, so wait for its end."""
        if self._observes_backward:
            return
        self._observes_backward = True
        autograd: Any = torch.autograd
        run = autograd._engine_run_backward

        @functools.wraps(run)
        def run_and_advance(*args: Any, **kwargs: Any) -> Any:
            result = run(*args, **kwargs)
            has_stepped = self._iterations.count != self._steps
            if has_stepped and not (self._channel.is_closed or self._depth):
                with self._guarded():
                    if not is_in_backward():
                        self._advance()
            return result

        autograd._engine_run_backward = torch.compiler.disable(run_and_advance)

    def _advance(self) -> None:
        here = os.getpid(), threading.get_ident()
        self._owner = self._owner or here
        if self._owner != here:
            return
        ends_step = self._iterations.count != self._steps
        self._steps = self._iterations.count
        was_miscounted, self._iterations.was_miscounted = self._iterations.was_miscounted, False
        if was_miscounted and self._rank:
            self._rank.was_miscounted = True
        if self._stops_job and self._channel.is_stopping():
            self._end("stopped")
            return
        if time.monotonic() > self._reported_at + PROGRESS_EVERY_S:
            self._report_progress()
        if self._channel.is_closed:
            return
        try:
            if self._task:
                self._task.send(ends_step)
            else:
                self._task = self._begin()
                next(self._task)
        except StopIteration:
            self._end("finished")

    def _begin(self) -> Task:
        atexit.register(self._report_progress)
        # Python would otherwise shut down with the profiler running, which can crash.
        atexit.register(self._close_task)
        if self._stops_job:
            holding.record_routine()
        self._rank = rank = Rank(self._channel, self._device, self._watcher)
        with rank.placed():
            yield from (tuning.tune if rank.settings["task"] == "tune" else recording.record)(rank)
        if self._stops_job and rank.settings["task"] != "tune":
            yield from rank.go_on_until_all_have_traced()
        if not self._stops_job:
            if rank.number == 0:
                # The next step includes saving the trace.
                folder = os.path.join(rank.settings["traces"], rank.job)
                self._step_log = StepLog(folder, self._iterations.count + 2)
            # Whichever commbench reports for the job needs every trace, but the job must not wait.
            self._channel.send("recorded")
            rank.arrive()
            while not rank.have_all_arrived():
                yield

    def _report_progress(self) -> None:
        self._reported_at = time.monotonic()
        if not self._channel.is_closed:
            self._channel.send("stepped", steps=self._steps)

    def _on_other_profiler(self) -> None:
        if self._channel.is_closed:
            return
        with self._guarded():
            if profilers.is_ours_running():
                raise JobError(profilers.OTHER_PROFILER)
            if not self._steps:
                self._channel.send("has-profiler", reason=profilers.OTHER_PROFILER)

    def _close_task(self) -> None:
        if self._task and self._owner == (os.getpid(), threading.get_ident()):
            with contextlib.suppress(Exception):
                self._task.close()

    def _end(self, kind: str, **fields: Any) -> None:
        self._close_task()
        if not self._stops_job:
            self._channel.send(kind, **fields)
        elif kind == "finished" and self._rank:
            holding.hold(self._channel, kind, self._rank.await_others)
        else:
            holding.hold(self._channel, kind, **fields)
        self._channel.is_closed = True
