"""A rank's device: its clock, its memory and its name.

Only this module and `core/device.py`, which detects GPUs without torch, name CUDA.
"""

import contextlib
import ctypes
import gc
import os
import platform
import re
import resource
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch

from commbench.core.device import CPU
from commbench.host.gpus import driver_versions
from commbench.host.topology import Placement

# Leaves room for what the memory estimates miss.
USABLE_SHARE = 0.9


@contextmanager
def _gpus_hidden() -> Iterator[None]:
    is_available, torch.cuda.is_available = torch.cuda.is_available, lambda: False
    try:
        yield
    finally:
        torch.cuda.is_available = is_available


class Device:
    """The CPU. A GPU overrides what differs."""

    is_gpu = False
    # The built-in itself, because a method around it would be part of every sample.
    now: Any = staticmethod(time.perf_counter_ns)

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def synchronize(self) -> None:
        """Waits until the device has finished all queued work."""

    def seconds(self, start: Any, end: Any) -> float:
        return float(end - start) / 1e9

    def name(self) -> str:
        with contextlib.suppress(OSError):
            if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
                return found[1]
        return platform.processor() or platform.machine()

    def versions(self, backend: str) -> dict[str, str]:
        return {}

    def uses_tf32(self) -> bool | None:
        return None

    def as_only_device(self) -> AbstractContextManager[object]:
        """For code that assumes that its tensors are on a GPU whenever the host has one."""
        return _gpus_hidden()

    def used_bytes(self) -> int:
        return int(psutil.Process().memory_info().rss)

    def free_bytes(self, placement: Placement) -> int:
        """This rank's share."""
        free = (
            min([psutil.virtual_memory().available, *cgroup_free_bytes()])
            // placement.ranks_on_host
        )
        address_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
        if address_limit != resource.RLIM_INFINITY:
            free = min(free, address_limit - psutil.Process().memory_info().vms)
        return max(int(USABLE_SHARE * free), 0)

    def release_freed_memory(self) -> None:
        """Returns what the allocators keep for reuse, which would count as used."""
        gc.collect()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
            trim(0)


class _Gpu(Device):
    is_gpu = True

    def now(self) -> torch.cuda.Event:
        """An event on the current stream. The host runs ahead, so its clock would be wrong."""
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def seconds(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float:
        return float(start.elapsed_time(end)) / 1e3

    def name(self) -> str:
        return f"{torch.cuda.get_device_name(self._device)} ({self._device})"

    def versions(self, backend: str) -> dict[str, str]:
        hip = torch.version.hip
        versions = {"hip": str(hip)} if hip else {"cuda": str(torch.version.cuda)}
        if backend == "nccl":
            versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
        return versions | driver_versions()

    def uses_tf32(self) -> bool:
        # Reading the older switch raises an error once a script has set the newer one.
        matmul = torch.backends.cuda.matmul
        precision = getattr(matmul, "fp32_precision", None)
        is_on = matmul.allow_tf32 if precision is None else precision == "tf32"
        is_forced = os.environ.get("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE") == "1"
        return bool(is_on or is_forced) and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"

    def as_only_device(self) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def used_bytes(self) -> int:
        return torch.cuda.memory_allocated(self._device)

    def free_bytes(self, placement: Placement) -> int:
        return int(USABLE_SHARE * torch.cuda.mem_get_info(self._device)[0] / placement.ranks_on_gpu)

    def release_freed_memory(self) -> None:
        super().release_freed_memory()
        torch.cuda.empty_cache()


@cache
def device_of(device: torch.device) -> Device:
    return Device(device) if device.type == CPU else _Gpu(device)


def select_device(kind: str, gpu_index: int) -> torch.device:
    if kind == CPU:
        return torch.device(CPU)
    torch.cuda.set_device(gpu_index)
    return torch.device(kind, gpu_index)


def cgroup_free_bytes(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """The free memory under each limit that a container or a scheduler has set."""
    lines = membership.read_text().splitlines() if membership.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers:
            top, files = root, ("memory.max", "memory.current")
        elif "memory" in controllers.split(","):
            top, files = root / "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes")
        else:
            continue
        own = Path(path.lstrip("/"))
        for folder in (top / level for level in (own, *own.parents)):
            # A level without a limit has no such file, or says "max".
            with contextlib.suppress(OSError, ValueError):
                limit, used = (int((folder / name).read_text()) for name in files)
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                cache = stats.get("total_inactive_file", stats.get("inactive_file", "0"))
                yield limit - used + int(cache)
