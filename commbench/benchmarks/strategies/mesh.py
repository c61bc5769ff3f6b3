"""Device meshes whose groups have the run's timeout, and are made once."""

from __future__ import annotations

import torch
from torch.distributed.device_mesh import DeviceMesh

from commbench.worker.peers import Peers


def device_mesh(peers: Peers, **sizes: int) -> DeviceMesh:
    """Neighbouring ranks differ along the last dimension."""
    ranks = torch.arange(peers.size).view(*sizes.values())
    groups = [
        peers.team(ranks.movedim(dimension, -1).reshape(-1, size).tolist()).group
        for dimension, size in enumerate(sizes.values())
    ]
    return DeviceMesh.from_group(groups, peers.device.type, ranks, mesh_dim_names=tuple(sizes))
