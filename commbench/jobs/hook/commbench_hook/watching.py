"""A thread that notices when the rank stalls, and reports what it is doing.

A healthy rank writes nothing to the shared folder after its first steps.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import faulthandler
import json
import os
import signal
import statistics
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from . import rank_state
from .iterations import enclosing_loops
from .watch_files import BUSY, FATAL, FINAL, PLACE, REQUESTS, RESUMED, STALLED

TICK_S = 0.5
# A stall is a pause of so many usual steps, and at least this long.
STALL_STEPS, LEAST_STALL_S, LEAST_STARTUP_STALL_S = 10, 10.0, 20.0
# The script's place is noted at these steps. The first can be a warm-up in another place.
PLACED_STEPS = (1, 3)


class Watcher:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._folder, self._local = Path(settings["watch"]), Path(settings["local"])
        self._reset()

    def _reset(self) -> None:
        self._pid, self._name = os.getpid(), f"{os.uname().nodename}-{os.getpid()}"
        self._thread = threading.main_thread().ident or 0
        self._lock, self._steps = threading.Lock(), 0
        # Odd while commbench itself keeps the rank busy.
        self._busy_marks = 0
        self._place: dict[str, Any] = {}
        self._is_started = self._has_ended = self._catches_faults = self._catches_sigterm = False

    def install(self) -> None:
        show = sys.excepthook

        def report_and_show(kind: type[BaseException], error: BaseException, frames: Any) -> None:
            self._end(error)
            show(kind, error, frames)

        sys.excepthook = report_and_show
        atexit.register(lambda: self._end(getattr(sys, "last_value", None)))
        os.register_at_fork(after_in_child=self._after_fork)
        rank_state.count_messages()
        self._start()

    def _start(self) -> None:
        self._is_started = True
        with contextlib.suppress(Exception):
            self._register()
        # Not a Thread, since a script may join all of those.
        _thread.start_new_thread(self._watch, ())

    def _after_fork(self) -> None:
        if self._catches_faults:
            faulthandler.disable()
        if self._catches_sigterm and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            faulthandler.unregister(signal.SIGTERM)
        self._reset()

    def note_step(self, count: int) -> None:
        if count == self._steps:
            return
        self._steps = count
        if not self._is_started:
            self._start()
        with contextlib.suppress(OSError):
            counter = self._local / str(self._pid)
            if count in PLACED_STEPS:
                self._thread = threading.get_ident()
                stack = rank_state.stack_of(sys._getframe())
                self._register(step_stack=stack, step_loops=enclosing_loops())
                counter.touch()
            # A file's size outlives a process that is killed, and needs no open file.
            os.truncate(counter, count)

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        marker = self._folder / f"{self._name}{BUSY}"
        with contextlib.suppress(OSError):
            marker.touch()
        self._busy_marks += 1
        try:
            yield
        finally:
            self._busy_marks += 1
            with contextlib.suppress(OSError):
                marker.unlink()

    def _write(self, suffix: str, fields: dict[str, Any]) -> None:
        draft = self._folder / f".{self._name}-{threading.get_ident()}"
        draft.write_text(json.dumps(fields))
        draft.rename(self._folder / f"{self._name}{suffix}")

    def _register(self, **more: Any) -> None:
        alone: dict[str, Any] = {"rank": 0, "size": 1} if more and not self._place else {}
        if not (found := (rank_state.place(self._thread) or alone) | more):
            return
        own: dict[str, Any] = {
            "host": os.uname().nodename,
            "pid": self._pid,
            "thread": self._thread,
        }
        is_first, self._place = not self._place, self._place | found | own
        self._write(PLACE, self._place | {"on_host": rank_state.ranks_on_host(self._place["rank"])})
        if is_first:
            self._catch_signals()

    def _catch_signals(self) -> None:
        """Python then writes its stack before it dies. The script's own handlers stay."""
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        file = os.open(self._folder / f"{self._name}{FATAL}", flags, 0o600)
        if not faulthandler.is_enabled():
            faulthandler.enable(file)
            self._catches_faults = True
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            faulthandler.register(signal.SIGTERM, file, chain=True)
            self._catches_sigterm = True

    def _end(self, error: BaseException | None) -> None:
        """The thread must not be inside torch while Python shuts down."""
        is_locked = self._lock.acquire(timeout=5)
        with contextlib.suppress(Exception):
            if not (self._has_ended or self._place):
                self._register()
            if self._place and not self._has_ended:
                self._write(FINAL, self._final_state(error))
        self._has_ended = True
        if is_locked:
            self._lock.release()

    def _final_state(self, error: BaseException | None) -> dict[str, Any]:
        state = {"status": "exited", "steps": self._steps, "failed_at": time.time()}
        if not isinstance(error, Exception):
            return state
        frames = traceback.extract_tb(error.__traceback__)
        stack = [(one.name, one.filename, one.lineno or 0) for one in reversed(frames)]
        text = traceback.format_exception_only(type(error), error)[-1]
        return state | {"status": "crashed", "error": text, "stack": stack, **rank_state.calls()}

    def _watch(self) -> None:
        clock, answered = _StallClock(), set[str]()
        while True:
            time.sleep(TICK_S)
            with self._lock, contextlib.suppress(Exception):
                if self._has_ended:
                    return
                if "backend" not in self._place and self._is_news(rank_state.place(self._thread)):
                    self._register()
                if self._place:
                    self._tick(clock, answered)

    def _is_news(self, place: dict[str, Any] | None) -> bool:
        return bool(place and not place.items() <= self._place.items())

    def _tick(self, clock: _StallClock, answered: set[str]) -> None:
        frame = sys._current_frames().get(self._thread)
        # Entering init_process_group and its kin counts as progress too.
        is_in_c10d = bool(frame and "torch/distributed" in frame.f_code.co_filename)
        del frame
        if event := clock.tick(
            self._steps, (rank_state.call_count(), is_in_c10d), self._busy_marks
        ):
            (self._folder / event).touch()
        for request in set(os.listdir(self._folder / REQUESTS)) - answered:
            answered.add(request)
            stack = rank_state.stack_of(sys._current_frames().get(self._thread))
            state = {"status": "running", "steps": self._steps, "stalled_s": clock.idle_s}
            self._write(f".{request}", state | {"stack": stack, **rank_state.calls()})


class _StallClock:
    """It counts ticks, so that the time in which the whole job was suspended is left out."""

    def __init__(self) -> None:
        self.idle_s = self._since_step_s = self._longest_s = 0.0
        self._steps = self._busy_marks = 0
        self._progress: object = None
        self._steps_s: deque[float] = deque(maxlen=32)
        self._has_stalled = self._is_announced = False

    def tick(self, steps: int, progress: object, busy_marks: int) -> str | None:
        if busy_marks % 2 or busy_marks != self._busy_marks:
            self.idle_s, self._since_step_s, self._busy_marks = 0.0, 0.0, busy_marks
        self.idle_s += TICK_S
        self._since_step_s += TICK_S
        if (steps, progress) != (self._steps, self._progress):
            self._longest_s = max(self._longest_s, self.idle_s if self._steps else 0)
            self.idle_s, self._progress, self._is_announced = 0.0, progress, False
        if steps != self._steps:
            if taken := max(steps - max(self._steps, 1), 0):
                self._steps_s.append((self._since_step_s if self._steps else TICK_S) / taken)
            self._steps, self._since_step_s = steps, 0.0
            has_stalled, self._has_stalled = self._has_stalled, False
            return RESUMED if has_stalled else None
        if self._is_announced or self.idle_s < self._stall_s():
            return None
        self._has_stalled = self._is_announced = True
        return STALLED

    def _stall_s(self) -> float:
        """A pause that has ended before, such as a checkpoint, is not reported again."""
        usual_s = LEAST_STARTUP_STALL_S
        if self._steps_s:
            usual_s = max(LEAST_STALL_S, STALL_STEPS * statistics.median_low(self._steps_s))
        timeout_s = rank_state.least_timeout_s()
        return min(max(usual_s, 1.5 * self._longest_s), max(timeout_s / 2, timeout_s - 60))
