"""Checks that replicas have the same parameters."""

import zlib
from collections.abc import Container, Iterable

import torch

from commbench.worker.peers import Peers


def frozen_names(weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
    return {name for name, weight in weights if not weight.requires_grad}


def replica_problem(
    weights: Iterable[tuple[str, torch.Tensor]], frozen: Container[str], peers: Peers
) -> str | None:
    """Compares each tensor's checksum with that on the lowest rank that has the tensor."""
    mine, diverged = {}, []
    for name, weight in weights:
        mine[name] = zlib.crc32(weight.detach().cpu().flatten().view(torch.uint8).numpy().data)
        # Replicas that are all NaN would match. A frozen mask may contain infinities.
        if (weight.isnan() | weight.isinf() & (name not in frozen)).any():
            diverged.append(name)
    firsts: dict[str, tuple[int, int]] = {}
    for rank, checksums in enumerate(peers.all_gather(mine)):
        firsts = {name: (rank, checksum) for name, checksum in checksums.items()} | firsts
    if differing := [name for name in mine if mine[name] != firsts[name][1]]:
        return (
            f"replicas differ: {len(differing)} of {len(mine)} parameter tensors are not "
            f"rank {firsts[differing[0]][0]}'s, first {differing[0]}"
        )
    return f"training diverged: {diverged[0]} is not finite" if diverged else None
