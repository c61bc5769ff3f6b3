"""The part of `profile` and `tune` that runs inside the user's job.

The job may use another Python environment, so this imports only the standard library and torch,
and works on Python 3.9.
"""

from __future__ import annotations

import importlib.util
import os
import sys
import traceback
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .channel import SETTINGS_VARIABLE, Channel

# Set by a launcher's rank, so that the programs that it starts know that they are not ranks.
_RANK_VARIABLE = "COMMBENCH_JOB_RANK_PID"


def install() -> None:
    if SETTINGS_VARIABLE not in os.environ:
        return
    channel, pid = Channel(), str(os.getpid())
    sys.meta_path.insert(0, _AfterTorch(channel))
    if "LOCAL_RANK" in os.environ and os.environ.setdefault(_RANK_VARIABLE, pid) == pid:
        _report_crashes(channel)


class _AfterTorch:
    """Waits for the script's own import, since a script can set variables that torch reads."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_observe(module: ModuleType) -> None:
                execute(module)
                from .observer import Observer

                Observer(self._channel).install()

            spec.loader.exec_module = execute_and_observe  # type: ignore[method-assign]
        return spec


def _report_crashes(channel: Channel) -> None:
    """Otherwise every rank would print a traceback, and the launcher one more."""
    show, pid = sys.excepthook, os.getpid()

    def report(kind: type[BaseException], error: BaseException, frames: Any) -> None:
        if os.getpid() == pid and not channel.is_closed and isinstance(error, Exception):
            text = "".join(traceback.format_exception(kind, error, frames))
            channel.send("crashed", rank=os.environ.get("RANK"), traceback=text)
            channel.await_kill()
        show(kind, error, frames)

    sys.excepthook = report
