"""Writes down the time of every step of a job that goes on after its trace, to show rare stalls."""

from __future__ import annotations

import atexit
import contextlib
import os
import time

FILE_NAME = ".later-steps"
WRITE_EVERY_S, MOST_STEPS = 0.2, 10**6


class StepLog:
    def __init__(self, folder: str, first_step: int) -> None:
        self._path, self._pid = os.path.join(folder, FILE_NAME), os.getpid()
        self._steps = range(first_step, first_step + MOST_STEPS)
        self._count, self._ended_at, self._written_at = 0, 0.0, 0.0
        self._lines: list[str] = []
        atexit.register(self._write)

    def note(self, count: int) -> None:
        """`count` is the number of steps so far."""
        if count == self._count:
            return
        now = time.perf_counter()
        if count in self._steps:
            self._lines.append(f"{now - self._ended_at:.6f}\n")
        self._count, self._ended_at = count, now
        if now > self._written_at + WRITE_EVERY_S:
            self._written_at = now
            self._write()

    def _write(self) -> None:
        lines, self._lines = self._lines, []
        if lines and os.getpid() == self._pid:
            with contextlib.suppress(OSError), open(self._path, "a", encoding="utf-8") as file:
                file.writelines(lines)
