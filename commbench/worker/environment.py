"""Describes a rank for the result file."""

from __future__ import annotations

import os
import platform

import torch

from commbench.core.backends import JAX
from commbench.core.results import RankInfo
from commbench.core.roster import INTERFACE_VARIABLE
from commbench.core.variables import shaping_performance
from commbench.core.version import __version__
from commbench.worker.device import device_of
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
        device_name=device_of(peers.device).name(),
        interface=os.environ.get(_INTERFACE_VARIABLES.get(peers.backend, "")),
        cores=cores,
        scheduler=scheduler,
        versions=_versions(peers),
        environment=shaping_performance(os.environ),
    )


def _versions(peers: Peers) -> dict[str, str]:
    versions = {
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()}",
        "commbench": __version__,
    }
    return versions | device_of(peers.device).versions(peers.backend) | peers.stack.versions()
