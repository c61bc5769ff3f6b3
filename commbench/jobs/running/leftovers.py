"""Removes the temporary files of a stopped job, where that certainly loses no data."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

import psutil

# The shared memory of NCCL, PyTorch, OpenMP, MPI, UCX and Python.
_LIBRARY_MEMORY = re.compile(
    r"nccl-|torch_\d|__KMP_REGISTERED_LIB_|(vader|sm)_segment\.|ucx_shm_|sem\.mp-"
)


def shared_memory(processes: Iterable[psutil.Process]) -> set[Path]:
    """The files in /dev/shm that the processes have mapped."""
    paths: set[Path] = set()
    for process in processes:
        with contextlib.suppress(OSError):
            maps = Path(f"/proc/{process.pid}/maps").read_text(errors="replace")
            paths.update(map(Path, re.findall(r" (/dev/shm/.*)", maps)))
    return paths


def remove_leftovers(temporary_list: Path, memory: set[Path], began_at: float) -> list[Path]:
    """Returns those that stay, because they hold data that the script may have meant to keep."""
    is_disposable: dict[Path, bool] = {}
    for path in memory:
        with contextlib.suppress(OSError):
            if path.stat().st_ctime >= began_at:
                is_disposable[path] = bool(_LIBRARY_MEMORY.match(path.name))
    for line in temporary_list.read_text().splitlines() if temporary_list.exists() else ():
        with contextlib.suppress(ValueError):
            name, flag = json.loads(line)
            is_disposable[Path(name)] = flag or is_disposable.get(Path(name), False)
    # What is inside a folder goes first.
    for path in sorted(is_disposable, reverse=True):
        with contextlib.suppress(OSError):
            if is_disposable[path] or not _has_data(path):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
    return sorted(filter(os.path.lexists, is_disposable))


def _has_data(path: Path) -> bool:
    return any(one.is_file() and one.stat().st_size for one in (path, *path.rglob("*")))
