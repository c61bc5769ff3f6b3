"""Describes a rank for the result file."""

import os
import platform

import torch

from commbench.core.backends import JAX
from commbench.core.results import RankInfo
from commbench.core.variables import performance_variables
from commbench.core.version import __version__
from commbench.host.topology import INTERFACE_VARIABLE
from commbench.worker.affinity import current_placement
from commbench.worker.device import device_of
from commbench.worker.peers import Peers

# MPI chooses its own transport.
_INTERFACES = {"gloo": INTERFACE_VARIABLE, JAX: INTERFACE_VARIABLE, "nccl": "NCCL_SOCKET_IFNAME"}


def describe_rank(peers: Peers) -> RankInfo:
    device, (cores, scheduler) = device_of(peers.device), current_placement()
    versions = {
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()}",
        "commbench": __version__,
    }
    return RankInfo(
        rank=peers.rank,
        host=peers.placement.host,
        device_name=device.name(),
        interface=os.environ.get(_INTERFACES.get(peers.backend_name, "")),
        cores=cores,
        scheduler=scheduler,
        versions=versions | device.versions(peers.backend_name) | peers.backend.versions(),
        environment=performance_variables(os.environ),
        nccl_lines=peers.nccl_lines or None,
    )
