"""Resumes this process if it stays stopped, because a launcher would wait for it forever."""

import ctypes
import math
import signal
import sys
import time

_SIGEV_SIGNAL = 0


class _Notification(ctypes.Structure):
    """Linux's sigevent, which has 64 bytes."""

    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("how", ctypes.c_int),
        ("rest", ctypes.c_byte * 56),
    )


class WakeUpAlarm:
    """A kernel timer that sends SIGCONT, which a running process ignores. Linux only."""

    def __init__(self) -> None:
        self._timer = ctypes.c_void_p()
        self._library = None
        if sys.platform == "linux":
            # Older C libraries keep the timers in a library of their own.
            library = ctypes.CDLL(None)
            library = library if hasattr(library, "timer_create") else ctypes.CDLL("librt.so.1")
            wake = ctypes.byref(_Notification(None, signal.SIGCONT, _SIGEV_SIGNAL))
            if library.timer_create(time.CLOCK_MONOTONIC, wake, ctypes.byref(self._timer)) == 0:
                self._library = library

    def set(self, seconds: float) -> None:
        if self._library:
            # The interval (none) and the delay, each in seconds and nanoseconds.
            fraction, whole = math.modf(seconds)
            times = (ctypes.c_long * 4)(0, 0, int(whole), int(fraction * 1e9))
            self._library.timer_settime(self._timer, 0, times, None)

    def close(self) -> None:
        if self._library:
            self._library.timer_delete(self._timer)
            self._library = None
