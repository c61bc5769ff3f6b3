"""A recommender's step as in HugeCTR: sharded tables, and the dense network under DDP.

As in HugeCTR, every rank reads the row indices of the whole global batch, so only pooled vectors
and their gradients are sent.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from commbench.benchmarks.embedding.model import Dlrm, random_samples
from commbench.benchmarks.embedding.spec import EmbeddingCase, Recommender
from commbench.benchmarks.strategies.strategy import (
    EndPhase,
    Gradients,
    Strategy,
    broadcast_weights,
)
from commbench.benchmarks.strategies.workload import run_strategy
from commbench.core.collectives import COLLECTIVES
from commbench.worker.backends.torch_backend import function_for
from commbench.worker.models.trainable import Trainable, autocast
from commbench.worker.peers import Peers


class _ByTable:
    """Each rank owns whole tables. It pools all samples in them, and sends each to its rank."""

    def __init__(self, shape: Recommender, ids: torch.Tensor, peers: Peers) -> None:
        parts = torch.arange(shape.tables).tensor_split(peers.size)
        self._counts = list(map(len, parts))
        first, self._own_count = int(parts[peers.rank][0]), self._counts[peers.rank]
        self.owned = (slice(first, first + self._own_count),)
        self._ids = ids[:, self.owned[0]].contiguous()
        self._starts = torch.arange(self._own_count, device=ids.device)[:, None] * shape.rows
        self._batch = len(ids) // peers.size
        self._of_own_tables = [self._batch * self._own_count] * peers.size
        self._of_own_samples = [self._batch * count for count in self._counts]

    def pool(self, rows: torch.Tensor) -> torch.Tensor:
        bags = (self._ids + self._starts).flatten(0, 1)
        return nn.functional.embedding_bag(bags, rows, mode="sum", sparse=True)

    def spread(self, pooled: torch.Tensor) -> torch.Tensor:
        mine = _all_to_all(pooled, self._of_own_tables, self._of_own_samples)
        parts = mine.split(self._of_own_samples)
        return torch.cat([part.unflatten(0, (self._batch, -1)) for part in parts], dim=1)

    def collect(self, gradient: torch.Tensor) -> torch.Tensor:
        parts = torch.cat([part.flatten(0, 1) for part in gradient.split(self._counts, dim=1)])
        return _all_to_all(parts, self._of_own_samples, self._of_own_tables)


def _all_to_all(sent: torch.Tensor, to_each: list[int], from_each: list[int]) -> torch.Tensor:
    received = sent.new_empty(sum(from_each), sent.shape[1])
    dist.all_to_all_single(received, sent, from_each, to_each)
    return received


class _ByRow:
    """Each rank owns every n-th row of every table. Reduce-scatter adds the partial sums."""

    def __init__(self, shape: Recommender, ids: torch.Tensor, peers: Peers) -> None:
        self.owned = slice(None), slice(peers.rank, None, peers.size)
        self._ids, self._rank, self._ranks = ids, peers.rank, peers.size
        own_rows = len(range(shape.rows)[self.owned[1]])
        self._starts = torch.arange(shape.tables, device=ids.device)[:, None] * own_rows

    def pool(self, rows: torch.Tensor) -> torch.Tensor:
        is_own = self._ids % self._ranks == self._rank
        places = (self._ids // self._ranks + self._starts)[is_own]
        counts = is_own.sum(dim=2).flatten()
        offsets = counts.cumsum(0) - counts
        return nn.functional.embedding_bag(places, rows, offsets, mode="sum", sparse=True)

    def spread(self, pooled: torch.Tensor) -> torch.Tensor:
        mine = pooled.new_empty(len(pooled) // self._ranks, pooled.shape[1])
        function_for(COLLECTIVES["reduce-scatter"])(mine, pooled)
        return mine.view(-1, len(self._starts), pooled.shape[1])

    def collect(self, gradient: torch.Tensor) -> torch.Tensor:
        mine = gradient.flatten(0, 1).contiguous()
        gathered = mine.new_empty(len(mine) * self._ranks, mine.shape[1])
        function_for(COLLECTIVES["allgather"])(gathered, mine)
        return gathered


class _Exchange(torch.autograd.Function):
    """Part of the backward pass, so it runs while DDP's buckets are in flight."""

    @staticmethod
    def forward(context: Any, pooled: torch.Tensor, sharding: _ByTable | _ByRow) -> torch.Tensor:
        context.sharding = sharding
        return sharding.spread(pooled)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        # The loss is a mean over the ranks, as DDP assumes.
        return context.sharding.collect(gradient / dist.get_world_size()), None


class ShardedEmbeddings(Strategy[EmbeddingCase]):
    # DDP rebuilds its buckets in the second step.
    settling_steps = 1

    def __init__(self, case: EmbeddingCase, peers: Peers) -> None:
        super().__init__(case, peers)
        whole = self.load_unsharded(case, peers)
        assert isinstance(whole.model, Dlrm)
        self._features, self._loss_fn = whole.args[0], whole.loss_fn
        ids = torch.cat([_samples(case, rank)[1] for rank in range(peers.size)]).to(peers.device)
        by = _ByTable if case.sharding == "table" else _ByRow
        self._sharding = by(case.shape, ids, peers)
        self._rows = nn.Parameter(self._own_part(whole.model.tables.detach()).clone())
        dense = whole.model.dense
        self._dense = dense if case.forward_only else DistributedDataParallel(dense)
        self._tables_name = f"rank {peers.rank}'s part of the tables"
        self.train({self._tables_name: self._rows, **dict(dense.named_parameters("dense"))})

    @classmethod
    def trains(cls, case: EmbeddingCase) -> bool:
        return not case.forward_only

    @classmethod
    def load_unsharded(cls, case: EmbeddingCase, peers: Peers) -> Trainable:
        torch.manual_seed(0)
        features, ids, clicks = _samples(case, peers.rank)
        loss = partial(
            nn.functional.binary_cross_entropy_with_logits, target=clicks.to(peers.device)
        )
        made = Trainable(Dlrm(case.shape), (features, ids), {}, loss, len(ids), None)
        return broadcast_weights(made.on(peers.device))

    def forward_backward(self, end_phase: EndPhase) -> torch.Tensor:
        trains = self.trains(self.case)
        with torch.set_grad_enabled(trains):
            pooled = _Exchange.apply(self._sharding.pool(self._rows), self._sharding)  # type: ignore[no-untyped-call]
            with autocast(self.peers.device.type, self.case.precision):
                loss = self._loss_fn(self._dense(self._features, pooled))
        end_phase("forward")
        if trains:
            loss.backward()
            end_phase("backward")
        return loss.detach()

    def update(self, learn: bool, end_phase: EndPhase) -> None:
        if not self.case.forward_only:
            super().update(learn, end_phase)

    def gradients(self, expected: Mapping[str, torch.Tensor]) -> Gradients:
        own = {self._tables_name: self._own_part(expected["tables"])} if expected else {}
        return super().gradients({**expected, **own})

    def _own_part(self, tables: torch.Tensor) -> torch.Tensor:
        return tables[self._sharding.owned].flatten(0, 1)


def _samples(case: EmbeddingCase, rank: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return random_samples(case.shape, case.batch, case.lookups, rank)


run = partial(run_strategy, ShardedEmbeddings)
