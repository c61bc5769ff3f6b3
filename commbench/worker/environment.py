"""Describes a rank for the result file."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import socket
from importlib import metadata
from pathlib import Path

import torch

from commbench.spec.results import RankInfo
from commbench.worker.peers import Peers
from commbench.worker.placement import current_placement

# Results get passed around, so only settings that shape performance are recorded.
_RECORDED = re.compile(
    r"(NCCL|TORCH_NCCL|GLOO|TORCH_GLOO)_\w+|(OMP|MKL)_NUM_THREADS|CUDA_VISIBLE_DEVICES"
    r"|CUDA_DEVICE_MAX_CONNECTIONS|CUDA_LAUNCH_BLOCKING|TORCH_DISTRIBUTED_DEBUG"
)
_SECRET = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH")


def describe_rank(peers: Peers) -> RankInfo:
    cores, scheduler = current_placement()
    return RankInfo(
        rank=peers.rank,
        host=socket.gethostname(),
        device_name=_device_name(peers.device),
        interface=os.environ.get(f"{peers.backend.upper()}_SOCKET_IFNAME"),
        cores=cores,
        scheduler=scheduler,
        versions=_versions(peers),
        environment={
            name: value.encode(errors="replace").decode()
            for name, value in sorted(os.environ.items())
            if _RECORDED.fullmatch(name) and not _SECRET.search(name)
        },
    )


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} ({device})"
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1]
    return platform.processor() or platform.machine()


def _versions(peers: Peers) -> dict[str, str]:
    versions = {
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()}",
    }
    with contextlib.suppress(metadata.PackageNotFoundError):
        versions["commbench"] = metadata.version("commbench")
    if peers.device.type == "cuda":
        versions["cuda"] = str(torch.version.cuda)
    if peers.backend == "nccl":
        versions["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return versions
