"""How long a job's background work is awaited, on a fake clock."""

from types import SimpleNamespace

import pytest

from commbench.jobs.hook.commbench_hook import writes
from commbench.jobs.hook.commbench_hook.activity import BusyTask, OpenFile


def file(name, size, at, is_lines=False):
    return OpenFile(name, int(size), at, False, False, is_lines)


def saver(work_s=0.0, waits_for_disk=False):
    return BusyTask(2, "saver", work_s, waits_for_disk)


MONITOR = BusyTask(1, "monitor", 0.0, False)
# Each gives the workers and the open files at a time, then the wait and what it leaves unfinished.
CASES = {
    "idle": (lambda t: ([], []), 0.2, []),
    "a monitor and its log": (lambda t: ([MONITOR], [file("old", t * 99, t, True)]), 3.2, []),
    "a slow checkpoint": (lambda t: ([saver()], [file("ck", t, t)]) if t < 200 else IDLE, 200, []),
    "a long fsync": (lambda t: ([saver(0, True)], [file("ck", 9, 0)]) if t < 90 else IDLE, 90, []),
    "serializing": (lambda t: ([saver(t)], []) if t < 90 else IDLE, 90, []),
    "a stalled checkpoint": (lambda t: ([saver()], [file("ck", 9, 0)]), 30, ["ck"]),
    "an endless checkpoint": (lambda t: ([saver()], [file("ck", t, t)]), 603, ["ck"]),
    "begun before step 1": (lambda t: ([], [file("old", t * 1e6, t)]) if t < 90 else IDLE, 90, []),
    "a binary log": (lambda t: ([], [file("events", t * 99, t)._replace(stays_open=True)]), 33, []),
    "a late monitor": (lambda t: ([saver()], [file("new", 9 + t * 99, t, True)]), 30.2, []),
    "nothing written yet": (lambda t: ([saver()], [file("ck", 0, 0, True)]), 30, ["ck"]),
    "begun before step 1, with pauses": (
        lambda t: ([MONITOR], [file("old", t // 9 * 1e5, t // 9 * 9)]) if t < 90 else IDLE,
        90,
        [],
    ),
    "a lock": (lambda t: ([], [file("lock", 0, -9, True)]), 0.2, []),
}
IDLE = [], []


@pytest.mark.parametrize(("activity", "expected_s", "unfinished"), CASES.values(), ids=CASES)
def test_work_is_awaited_while_it_makes_progress(monkeypatch, activity, expected_s, unfinished):
    now_s = 0.0
    monkeypatch.setattr(writes, "time", SimpleNamespace(time=lambda: now_s))
    routine = writes.Routine()
    routine.record([MONITOR], [file("old", 0, 0)])
    wait = writes.Wait(routine, timeout_s=600)
    while not wait.is_over(*activity(now_s)):
        now_s += 0.1
    assert (now_s, wait.unfinished_files) == (pytest.approx(expected_s, abs=0.35), unfinished)
