"""Detects this machine's resources without importing torch."""

import contextlib
import importlib.util
import os
import re
import resource
import socket
import struct
import sys
from dataclasses import dataclass
from pathlib import Path

from commbench.core.errors import UsageError
from commbench.host.gpus import Gpus, find_gpus, is_gpu_build

# Linux's number for the option; Python's socket module does not name it.
SO_MAX_PACING_RATE = 47


@dataclass(frozen=True)
class Machine:
    cores: int
    memory_bytes: int
    gpus: int
    torch_has_gpu: bool
    can_pace: bool
    can_pin: bool
    gpu_problem: str | None = None
    has_bfloat16: bool = False


def probe_machine() -> Machine:
    return Machine(
        cores=len(allowed_cores()),
        memory_bytes=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        gpus=len(visible_gpus().found),
        torch_has_gpu=is_gpu_build(torch_source("version.py")),
        can_pace=_can_pace(),
        can_pin=hasattr(os, "sched_setaffinity"),
        gpu_problem=visible_gpus().problem,
        has_bfloat16=all(gpu.has_bfloat16 for gpu in visible_gpus().found),
    )


def visible_gpus() -> Gpus:
    return find_gpus(torch_source("version.py"), _torch_folder())


def allowed_cores() -> tuple[int, ...]:
    if hasattr(os, "sched_getaffinity"):
        return tuple(sorted(os.sched_getaffinity(0)))
    return tuple(range(os.cpu_count() or 1))


def allow_many_files() -> None:
    """Raises the limit on open files, usually 1,024: a rank connects to every other rank."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def set_pacing_rate(connection: socket.socket, rate_bit_s: int | None) -> None:
    """Have the kernel limit what `connection` sends; None lifts the limit."""
    wanted = struct.pack("Q", 2**64 - 1 if rate_bit_s is None else rate_bit_s // 8)
    connection.setsockopt(socket.SOL_SOCKET, SO_MAX_PACING_RATE, wanted)
    # Some sandboxes accept the option and ignore it.
    held = connection.getsockopt(socket.SOL_SOCKET, SO_MAX_PACING_RATE, len(wanted))
    if rate_bit_s is not None and held != wanted:
        raise OSError("the kernel did not take the pacing rate")


def _can_pace() -> bool:
    if sys.platform != "linux":
        return False
    try:
        with socket.socket() as connection:
            set_pacing_rate(connection, 10**9)
    except OSError:
        return False
    return True


def torch_release() -> tuple[int, int] | None:
    found = re.search(r"__version__\b.*=\s*['\"]([0-9]+)\.([0-9]+)", torch_source("version.py"))
    return (int(found[1]), int(found[2])) if found else None


def torch_source(name: str) -> str:
    try:
        return (_torch_folder() / name).read_text(encoding="utf-8")
    except OSError:
        return ""


def _torch_folder() -> Path:
    found = importlib.util.find_spec("torch")
    return Path(found.origin).parent if found and found.origin else Path(os.devnull)


def require_torch(feature: str, least: tuple[int, int]) -> None:
    if (found := torch_release()) and found < least:
        needed, installed = (".".join(map(str, one)) for one in (least, found))
        raise UsageError(f"{feature} needs torch {needed} or later, not {installed}.")
