"""Holds a rank between two steps while its writes finish, until commbench stops the job."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, Callable

from .activity import BusyTask, OpenFile, busy_processes, busy_threads, descendants, open_files
from .channel import FileChannel
from .writes import POLL_S, Routine, Wait

# Files of these types cannot be read unless they were closed.
_ARCHIVES = {
    "zipfile": "ZipFile",
    "tarfile": "TarFile",
    "gzip": "GzipFile",
    "bz2": "BZ2File",
    "lzma": "LZMAFile",
    "h5py": "File",
}
_routine = Routine()


def record_routine() -> None:
    _routine.record(*_activity())


def _activity() -> tuple[list[BusyTask], Iterator[OpenFile]]:
    others = descendants(os.getpid())
    return [*busy_threads(), *busy_processes(others)], open_files([os.getpid(), *others])


def hold(
    channel: FileChannel, kind: str, await_others: Callable[[], None] = lambda: None, **fields: Any
) -> None:
    """Sends the message. Returns only if commbench is no longer there to stop the job."""
    channel.send(kind, holds=True, **fields)
    if channel.is_closed:
        return
    try:
        # The script must not save on a signal, as when its launcher sees another rank end.
        _set_handlers([one for one in signal.Signals if callable(signal.getsignal(one))], True)
        wait = _await_writes(channel)
        await_others()
        _set_handlers([signal.SIGTERM, signal.SIGINT, signal.SIGHUP], False)
        deadline, is_reported = wait.began_at + wait.limit_s, False
        while True:
            # A waiting thread can still wake up, and begin a write.
            tasks = {one.name for one in busy_threads() if not _routine.has_worker(one)}
            if tasks.difference(wait.unfinished_workers):
                channel.send("resumed", holds=True)
                wait, is_reported = _await_writes(channel), False
            if not is_reported:
                channel.send("held", files=wait.unfinished_files, workers=wait.unfinished_workers)
                is_reported = True
            if channel.is_gone() or time.time() > deadline:
                break
            time.sleep(POLL_S)
    finally:
        # The script's finally blocks and exit handlers might save a checkpoint.
        os._exit(0 if kind == "finished" else 1)


def _set_handlers(signals: list[signal.Signals], ignore: bool) -> None:
    if threading.current_thread() is threading.main_thread():
        for one in signals:
            # Ignoring SIGCHLD would hide the exit codes of the rank's children.
            is_ignored = ignore and one != signal.SIGCHLD
            signal.signal(one, signal.SIG_IGN if is_ignored else signal.SIG_DFL)


def _await_writes(channel: FileChannel) -> Wait:
    _flush_files()
    wait, reported = Wait(_routine, channel.settings["timeout_s"]), set()
    while not wait.is_over(*_activity()):
        if fresh := [name for name in wait.awaited if name not in reported]:
            reported.update(fresh)
            channel.send("waiting", names=fresh)
        time.sleep(POLL_S)
    _flush_files()
    if not wait.unfinished_workers:
        for module, name in _ARCHIVES.items():
            for archive in _instances(getattr(sys.modules.get(module), name, None)):
                with contextlib.suppress(Exception):
                    archive.close()
        _flush_files()
        wait.files_in_progress(_activity()[1])
    return wait


def _flush_files() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    for file in (*_instances(io.TextIOWrapper), *_instances(io.BufferedWriter, io.BufferedRandom)):
        with contextlib.suppress(Exception):
            # Flushing a full pipe would block.
            poller = select.poll()
            poller.register(file, select.POLLOUT)
            if file.writable() and poller.poll(0):
                file.flush()


def _instances(*kinds: Any) -> list[Any]:
    # isinstance would evaluate lazy objects.
    known = tuple(filter(None, kinds))
    return [one for one in gc.get_objects() if issubclass(type(one), known)] if known else []
