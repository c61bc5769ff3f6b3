"""Counts the script's optimizer steps, and advances commbench's task after each."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
import time
import traceback
from collections import Counter
from typing import Any, Callable

import torch

from . import recording, tuning
from .channel import Channel
from .rank import JobError, Rank, Task

# Writing a message at every step would slow the steps that are timed.
PROGRESS_EVERY_S = 1.0


class Observer:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._by_optimizer: Counter[int] = Counter()
        self._steps = self._depth = 0
        self._reported_at = -PROGRESS_EVERY_S
        self._task: Task | None = None

    def install(self) -> None:
        # A public post hook would run inside the profiler's annotation of the optimizer's step.
        optimizer: Any = torch.optim.Optimizer
        annotate = optimizer.profile_hook_step
        optimizer.profile_hook_step = staticmethod(lambda step: self._observed(annotate(step)))
        recording.on_other_profiler(self._refuse_other_profiler)
        if self._channel.settings["task"] == "tune":
            tuning.remember_wrappers()
        self._channel.send("imported")

    def _observed(self, step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def observed_step(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
            # One optimizer can wrap another.
            self._depth += 1
            try:
                result = step(optimizer, *args, **kwargs)
            finally:
                self._depth -= 1
            if not (self._depth or self._channel.is_closed):
                torch.compiler.disable(self._after_step)(optimizer)
            return result

        return observed_step

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        # With several optimizers, the first to take another step ends the job's step.
        self._by_optimizer[id(optimizer)] += 1
        if self._by_optimizer[id(optimizer)] <= self._steps:
            return
        self._steps += 1
        if time.monotonic() > self._reported_at + PROGRESS_EVERY_S:
            self._report_progress()
        try:
            self._task = self._task or self._begin(optimizer)
            next(self._task)
        except StopIteration:
            self._end("finished")
        except JobError as error:
            self._end("refused", reason=str(error))
        except Exception:
            self._end("failed", traceback=traceback.format_exc())

    def _begin(self, optimizer: torch.optim.Optimizer) -> Task:
        atexit.register(self._report_progress)
        rank = Rank(self._channel, optimizer.param_groups[0]["params"][0].device)
        with rank.placed():
            yield from (tuning.tune if rank.settings["task"] == "tune" else recording.record)(rank)

    def _report_progress(self) -> None:
        self._reported_at = time.monotonic()
        if not self._channel.is_closed:
            self._channel.send("stepped", steps=self._steps)

    def _refuse_other_profiler(self) -> None:
        if not self._channel.is_closed:
            if self._task:
                self._task.close()
            self._end("refused", reason=recording.OTHER_PROFILER)

    def _end(self, kind: str, **fields: Any) -> None:
        channel = self._channel
        if not channel.settings["keep_running"]:
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
        channel.send(kind, **fields)
        if not channel.settings["keep_running"]:
            channel.await_kill()
            os._exit(0 if kind == "finished" else 1)
        channel.is_closed = True
