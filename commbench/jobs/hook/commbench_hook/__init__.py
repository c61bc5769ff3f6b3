"""The part of `profile` and `tune` that runs inside the user's job.

The job may use another Python environment, so this imports only the standard library and torch,
and works on Python 3.9.
"""

from __future__ import annotations

import importlib.util
import os
import sys
import traceback
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Callable

from . import temporary
from .channel import RANK_VARIABLE, SETTINGS_VARIABLE, FileChannel


def install() -> None:
    if SETTINGS_VARIABLE not in os.environ:
        return
    channel, pid = FileChannel(), str(os.getpid())
    is_rank = "LOCAL_RANK" in os.environ and os.environ.setdefault(RANK_VARIABLE, pid) == pid
    _after_import("torch", lambda: _observe(channel))
    if channel.settings["keep_running"]:
        return
    _after_import("tempfile", lambda: temporary.list_paths_in(channel.settings["temporary_list"]))
    # Python's helper removes a stopped job's shared memory, and would blame the script for it.
    warnings.filterwarnings("ignore", "resource_tracker: There appear to be")
    if is_rank:
        _report_crashes(channel)


def _observe(channel: FileChannel) -> None:
    try:
        from .observer import Observer

        Observer(channel).install()
    except Exception:
        channel.send("failed", rank=os.environ.get("RANK"), traceback=traceback.format_exc())
        channel.is_closed = True


def _after_import(name: str, action: Callable[[], None]) -> None:
    """Waits for the script's own import, since a script can set variables that torch reads."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))


class _AfterImport:
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                self._action()

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


def _report_crashes(channel: FileChannel) -> None:
    """Otherwise every rank would print a traceback, and the launcher one more."""
    show, pid = sys.excepthook, os.getpid()

    def report(kind: type[BaseException], error: BaseException, frames: Any) -> None:
        if os.getpid() == pid and isinstance(error, Exception):
            from .holding import hold

            text = "".join(traceback.format_exception(kind, error, frames))
            hold(channel, "crashed", rank=os.environ.get("RANK"), traceback=text)
        show(kind, error, frames)

    sys.excepthook = report
