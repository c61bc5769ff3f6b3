"""The time of a collective on a cluster, while all other groups run the same collective."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Protocol

from commbench.core.collectives import COLLECTIVES
from commbench.prediction.cluster import Cluster


@dataclass(frozen=True)
class Spread:
    """How the ranks of a group are distributed over nodes, or over larger NVLink domains."""

    ranks: int
    # How many of them share a node. The group gets as many GPUs' share of the node's network.
    per_node: float
    # The fraction of a node's GPUs that send to another node at the same time.
    busy: float = 1.0

    @classmethod
    def of(cls, ranks: int, stride: int, gpus: int, gpus_per_node: int) -> Spread:
        """For ranks that are `stride` apart. If groups are placed differently, the slowest."""
        span = ranks * stride
        if gpus <= gpus_per_node or gpus_per_node % span == 0:
            return cls(ranks, ranks)
        return cls(ranks, max(min(gpus_per_node / stride, ranks / 2), 1))

    @property
    def crosses_nodes(self) -> bool:
        return self.per_node < self.ranks


class Network(Protocol):
    def time_s(self, collective: str, size_bytes: float, spread: Spread) -> float: ...


@dataclass(frozen=True)
class DescribedNetwork:
    cluster: Cluster

    def crossing_rate(self, spread: Spread) -> float:
        """A GPU also gets the bandwidth that idle GPUs leave, up to the rate of one NIC."""
        even = self.cluster.inter_node / self.cluster.gpus_per_node
        return spread.per_node * max(even, min(even / spread.busy, self.cluster.card_rate))

    def time_s(self, collective: str, size_bytes: float, spread: Spread) -> float:
        if spread.ranks == 1:
            return 0.0
        cluster, nodes = self.cluster, spread.ranks / spread.per_node
        rate = cluster.intra_node * cluster.intra_node_efficiency
        if spread.crosses_nodes:
            rate = min(rate, self.crossing_rate(spread) * cluster.inter_node_efficiency)
        # All-reduce uses a tree of nodes; the others use a ring.
        near, far = spread.ranks - nodes, nodes - 1
        if collective == "allreduce":
            near, far = 2 * (spread.per_node - 1), 2 * math.log2(nodes)
        latency_us = near * cluster.intra_node_latency_us + far * cluster.inter_node_latency_us
        wire_bytes = size_bytes * COLLECTIVES[collective].bus_factor(spread.ranks)
        return latency_us / 1e6 + wire_bytes / rate
