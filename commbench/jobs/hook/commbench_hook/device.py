"""The device that the script trains on. No other module of the hook names CUDA."""

from __future__ import annotations

import contextlib
import platform
import re
import time
from pathlib import Path
from typing import Any, Callable

import torch
import torch.profiler._utils
from torch.profiler import ProfilerActivity


def is_capturing_graph() -> bool:
    """A step that is captured into a CUDA graph does not run, and must not be disturbed."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def gradient_scaler() -> Any:
    """The class, which was only for GPUs before torch 2.3."""
    return getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler


def skip_graph_setup_while(is_profiling: Callable[[], bool]) -> None:
    """The setup starts and stops a profiler only to initialize CUPTI, as a running one has."""
    utilities: Any = torch.profiler._utils
    initialize = utilities._init_for_cuda_graphs
    utilities._init_for_cuda_graphs = lambda: None if is_profiling() else initialize()


class JobDevice:
    def __init__(self, parameters_on: torch.device) -> None:
        # With offloading, the parameters are on the CPU while a GPU computes.
        self._is_gpu = parameters_on.type == "cuda" or torch.cuda.is_initialized()
        self.kind = "cuda" if self._is_gpu else "cpu"
        self.activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if self._is_gpu else [])]
        is_known = parameters_on.type == "cuda"
        self._index = parameters_on.index if is_known else None

    def now(self) -> Any:
        """On a GPU, an event, because the host runs ahead."""
        if not self._is_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._index))
        return event

    def seconds(self, start: Any, end: Any) -> float:
        if not self._is_gpu:
            return float(end - start)
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def spare_bytes(self) -> int | None:
        """The GPU memory that the job has never needed. None on a CPU."""
        if not self._is_gpu:
            return None
        usable = torch.cuda.mem_get_info(self._index)[0] + torch.cuda.memory_reserved(self._index)
        return int(usable - torch.cuda.max_memory_allocated(self._index))

    def name(self) -> str:
        if self._is_gpu:
            return torch.cuda.get_device_name(self._index)
        with contextlib.suppress(OSError):
            if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
                return found[1]
        return platform.processor() or platform.machine()

    def versions(self, backend: str) -> dict[str, str]:
        return {"nccl": ".".join(map(str, torch.cuda.nccl.version()))} if backend == "nccl" else {}
