"""Checks that data-parallel replicas hold the same parameters."""

from __future__ import annotations

import zlib

import torch
from torch import nn

from commbench.worker.peers import Peers


def replica_problem(model: nn.Module, peers: Peers) -> str | None:
    """Compares bit for bit, through a checksum a tensor. Buffers may differ, and are left out."""
    parameters = dict(model.named_parameters())
    mine = [
        zlib.crc32(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
        for tensor in parameters.values()
    ]
    first = peers.share(mine)[0]
    differing = [name for name, a, b in zip(parameters, mine, first, strict=True) if a != b]
    if differing:
        return (
            f"replicas differ: {len(differing)} of {len(parameters)} parameter tensors are not "
            f"rank 0's, first {differing[0]}"
        )
    # Replicas that are all NaN would match.
    for name, tensor in parameters.items():
        if tensor.requires_grad and not tensor.isfinite().all():
            return f"training diverged: {name} is not finite"
    return None
