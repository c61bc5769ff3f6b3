"""Describes a rank for the result file."""

from __future__ import annotations

import contextlib
import os
import platform
import re
from importlib import metadata
from pathlib import Path

import torch

from commbench.core.backends import JAX
from commbench.core.results import RankInfo
from commbench.core.roster import INTERFACE_VARIABLE
from commbench.core.variables import shaping_performance
from commbench.worker.peers import Peers
from commbench.worker.placement import current_placement

# MPI chooses its own transport.
_INTERFACE_VARIABLES = {
    "gloo": INTERFACE_VARIABLE,
    JAX: INTERFACE_VARIABLE,
    "nccl": "NCCL_SOCKET_IFNAME",
}


def describe_rank(peers: Peers) -> RankInfo:
    cores, scheduler = current_placement()
    return RankInfo(
        rank=peers.rank,
        host=peers.seat.host,
        device_name=_device_name(peers.device),
        interface=os.environ.get(_INTERFACE_VARIABLES.get(peers.backend, "")),
        cores=cores,
        scheduler=scheduler,
        versions=_versions(peers),
        environment=shaping_performance(os.environ),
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
    return versions | peers.stack.versions()
