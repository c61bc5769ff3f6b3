"""What threads and processes are doing, and which files they write. Linux's /proc tells."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import stat
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

# A thread whose innermost frame is in one of these modules waits for work.
_WAITING = re.compile(
    r"threading|queue|selectors|multiprocessing\.(connection|queues|synchronize|pool)|socket"
    r"|concurrent\.futures\.thread"
)
# These programs stay alive between their jobs, as a forked process may.
_SERVERS = re.compile(rb"multiprocessing|loky|shm_manager|compile_worker")
# These survive their writer's sudden end.
_JOURNALS = re.compile(r"\.(db|sqlite3?)(-wal|-shm|-journal)?$|\.(wandb|log|lock)$|\.tfevents\.")
# Reading or writing this many bytes counts as much as a second on a CPU.
_BYTES_PER_S = 2**21
# A longer timer is probably a watchdog, which must not be given the time to fire.
_SHORT_TIMER_S = 3.0


class BusyTask(NamedTuple):
    """A thread or a process that is doing something."""

    key: int
    name: str
    # Grows with the CPU time that it uses and the bytes that it moves.
    work_s: float
    waits_for_disk: bool
    parent: int | None = None


class OpenFile(NamedTuple):
    """A file that is open for writing."""

    path: str
    size: int
    modified_at: float
    # Its writer never finishes it, as with a log, a database, or a compressor that waits for input.
    stays_open: bool
    # Standard output or error.
    is_output: bool
    # It is empty or ends with a whole line, as a log does.
    is_lines: bool


def _status(folder: str) -> tuple[str, list[str]]:
    """The program's name, and the fields from its state on."""
    name, _, fields = Path(folder, "stat").read_text(errors="replace").rpartition(")")
    return name.partition("(")[2], fields.split()


def _work_s(folder: str) -> float:
    ticks = sum(map(int, _status(folder)[1][11:13]))
    moved = 0
    with contextlib.suppress(OSError):
        moved = sum(map(int, re.findall(r"char: (\d+)", Path(folder, "io").read_text())))
    return ticks / os.sysconf("SC_CLK_TCK") + moved / _BYTES_PER_S


def descendants(root: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for folder in glob.glob("/proc/[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            children.setdefault(int(_status(folder)[1][1]), []).append(int(folder[6:]))
    found = [root]
    for pid in found:
        found += children.pop(pid, [])
    return found[1:]


def busy_threads() -> Iterator[BusyTask]:
    """This process's other Python threads, unless they wait for work."""
    frames = sys._current_frames()
    for thread in threading.enumerate():
        if thread is threading.current_thread() or thread.ident not in frames:
            continue
        stack = [
            (frame.f_globals.get("__name__", ""), frame.f_code.co_name)
            for frame, _ in traceback.walk_stack(frames[thread.ident])
        ]
        # An executor's job is unfinished even while it waits, as for another process.
        has_job = ("concurrent.futures.thread", "run") in stack
        is_due = isinstance(thread, threading.Timer) and thread.interval <= _SHORT_TIMER_S
        if _WAITING.fullmatch(stack[0][0]) and not (has_job or is_due):
            continue
        work_s, state, folder = 0.0, "", f"/proc/self/task/{thread.native_id}"
        with contextlib.suppress(OSError, IndexError):
            work_s, state = _work_s(folder), _status(folder)[1][0]
        yield BusyTask(thread.native_id or 0, f"thread {thread.name}", work_s, state == "D")


def busy_processes(pids: Iterable[int]) -> Iterator[BusyTask]:
    """Leaves out data loader workers and other servers while they wait for work."""
    for pid in pids:
        with contextlib.suppress(OSError, IndexError):
            name, (state, parent, *_) = _status(folder := f"/proc/{pid}")
            threads = glob.glob(f"{folder}/task/*")
            states = {_status(thread)[1][0] for thread in threads}
            command = Path(folder, "cmdline").read_bytes()
            is_server = _SERVERS.search(command) or command == _command_of(parent)
            # The process that it waits for is listed in its place.
            is_waiting = re.search("pipe_read|do_wait", _waits_in(folder))
            is_active = states & {"R", "D"} or any("nanosleep" in _waits_in(one) for one in threads)
            if state != "Z" and (is_active or not (is_server or is_waiting)):
                name = f"process {pid} ({name})"
                yield BusyTask(pid, name, _work_s(folder), "D" in states, int(parent))


def _command_of(pid: str) -> bytes:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    return b""


def _waits_in(folder: str) -> str:
    """The kernel's function in which it is blocked."""
    with contextlib.suppress(OSError):
        return Path(folder, "wchan").read_text()
    return ""


def open_files(pids: Iterable[int]) -> Iterator[OpenFile]:
    for link in (link for pid in pids for link in glob.glob(f"/proc/{pid}/fd/*")):
        with contextlib.suppress(OSError):
            path = os.readlink(link)
            if not path.startswith("/") or path.startswith(("/dev/", "/proc/", "/sys/")):
                continue
            info = Path(link.replace("/fd/", "/fdinfo/")).read_text()
            flags = int(info.partition("flags:")[2].split()[0], 8)
            if not flags & (os.O_WRONLY | os.O_RDWR):
                continue
            if stat.S_ISREG((found := os.stat(link)).st_mode) and found.st_nlink:
                size, is_output = found.st_size, link.endswith(("/1", "/2"))
                is_lines = not size or _ends_with_line(link, size)
                is_piped = "pipe_read" in _waits_in(link.partition("/fd/")[0])
                stays_open = bool(flags & os.O_APPEND or is_piped or _JOURNALS.search(path))
                yield OpenFile(path, size, found.st_mtime, stays_open, is_output, is_lines)


def _ends_with_line(path: str, size: int) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(max(size - 256, 0))
        end = file.read(min(size, 256))
        return end.endswith(b"\n") and not re.search(rb"[\0-\6]", end)
    return False
