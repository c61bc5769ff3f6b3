"""Decides how long to wait for a job's background work before the job is stopped.

What was already going on at the first step is routine, such as a log or a monitoring thread. It
may never end, so it gets little time. What began later, such as saving a checkpoint, gets as long
as it makes progress.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence

from .activity import BusyTask, OpenFile

POLL_S = 0.05
# The time for routine work, for other work without progress, and for all of it.
ROUTINE_S, STALL_S, LIMIT_S = 3.0, 30.0, 600.0
# A writer may be between two files for this long.
GAP_S = 0.2
# Less than these is not progress, since any logger or monitor does as much.
LEAST_WORK_S, LEAST_GROWTH_BYTES = 0.5, 2**16


class Routine:
    """The workers and files of the first step. Before that step, every worker is routine."""

    def __init__(self) -> None:
        self._workers: set[int] | None = None
        self._files: set[str] = set()

    def record(self, workers: Iterable[BusyTask], files: Iterable[OpenFile]) -> None:
        self._workers = {worker.key for worker in workers}
        self._files = {file.path for file in files}

    def has_worker(self, worker: BusyTask) -> bool:
        if self._workers is None:
            return True
        if worker.parent in self._workers:
            self._workers.add(worker.key)
        return worker.key in self._workers

    def has_file(self, file: OpenFile) -> bool:
        return file.is_output if self._workers is None else file.path in self._files


class Wait:
    def __init__(self, routine: Routine, timeout_s: float) -> None:
        self._routine, self.limit_s = routine, max(timeout_s, LIMIT_S)
        self._routine_s, self._stall_s = min(timeout_s, ROUTINE_S), min(timeout_s, STALL_S)
        self.began_at = self._progress_at = self._busy_at = time.time()
        self._work_s: dict[int, float] = {}
        # Each file as it was at its last progress, and the time of that.
        self._files: dict[str, tuple[OpenFile, float]] = {}
        self._has_workers = False
        # What the last poll still waited for.
        self.awaited: list[str] = []
        # Files that stopping now could cut short, and workers that it would interrupt.
        self.unfinished_files: list[str] = []
        self.unfinished_workers: list[str] = []

    def is_over(self, workers: Sequence[BusyTask], files: Iterable[OpenFile]) -> bool:
        """Call this repeatedly, with what the job is doing at the time."""
        now = time.time()
        waited_s, files = now - self.began_at, list(files)
        tasks = [one for one in workers if not self._routine.has_worker(one)]
        self.unfinished_workers, self._has_workers = [one.name for one in tasks], bool(workers)
        self.awaited = self.files_in_progress(files)
        for task in tasks:
            before_s = self._work_s.setdefault(task.key, task.work_s)
            if task.waits_for_disk or task.work_s >= before_s + LEAST_WORK_S:
                self._work_s[task.key], self._progress_at = task.work_s, now
        if now < self._progress_at + self._stall_s and waited_s < self.limit_s:
            self.awaited += self.unfinished_workers
        if self.awaited or (workers and waited_s < self._routine_s):
            self._busy_at = now
            return False
        # A routine writer may never pause for long.
        return now > self._busy_at + GAP_S or waited_s > self._stall_s

    def files_in_progress(self, files: Iterable[OpenFile]) -> list[str]:
        now, awaited, self.unfinished_files = time.time(), [], []
        for file in {one.path: one for one in files}.values():
            is_routine = self._routine.has_file(file)
            if ((is_routine or file.stays_open) and file.is_lines) or (
                is_routine and file.is_output
            ):
                continue
            # An empty file is a lock or a log, unless some unfinished work has just opened it.
            is_log = file.stays_open or (
                file.is_lines and bool(file.size or not self.unfinished_workers)
            )
            progress_at = self._progress_of(file, is_log, is_log or is_routine)
            is_patient = not is_log and (self._has_workers or not is_routine)
            is_recent = now < progress_at + (self._stall_s if is_patient else self._routine_s)
            if is_recent and now < self.began_at + self.limit_s + self._routine_s:
                awaited.append(file.path)
            if not is_log and (progress_at > self.began_at or not is_routine):
                self.unfinished_files.append(file.path)
        return awaited

    def _progress_of(self, file: OpenFile, is_log: bool, may_be_endless: bool) -> float:
        """When it last made progress. Small changes may never end, so they soon stop counting."""
        now = time.time()
        first_seen = file, min(file.modified_at, now)
        before, progress_at = self._files.get(file.path, first_seen)
        has_grown = abs(file.size - before.size) >= LEAST_GROWTH_BYTES
        is_early = now < self.began_at + (self._routine_s if file.is_lines else self._stall_s)
        if has_grown or (file != before and (is_early or not may_be_endless)):
            before, progress_at = file, now
            if has_grown or not is_log:
                self._progress_at = now
        self._files[file.path] = before, progress_at
        return progress_at
