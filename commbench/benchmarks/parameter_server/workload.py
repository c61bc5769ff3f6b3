"""Synchronous training with parameter servers (Li et al. 2014), over sends and receives.

The parameters are stored in one flat buffer, in the order in which their gradients become ready. It
is split into chunks, which are assigned to servers round-robin. A worker pushes a chunk's gradients
once all are ready. The server sums them, updates the chunk and sends it back, while the backward
pass of the earlier layers is still running.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise, product
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from commbench.benchmarks.parameter_server.spec import ServerCase
from commbench.benchmarks.steps.optimizers import optimizers
from commbench.benchmarks.strategies.strategy import EndPhase, Gradients, Strategy
from commbench.benchmarks.strategies.transfers import NoComm
from commbench.benchmarks.strategies.workload import run_strategy
from commbench.core.grouping import ranks_by
from commbench.worker.backends.backend import ProcessGroup
from commbench.worker.models.trainable import Trainable
from commbench.worker.peers import Peers


@dataclass(frozen=True)
class _Chunk:
    span: slice
    server: int


@dataclass(frozen=True)
class _Links:
    # Each direction has its own connections: NCCL would make a pull wait for later pushes.
    push: Any
    pull: Any
    # The workers that sum their gradients before the first of them pushes; by default, one.
    host: ProcessGroup
    pushers: Sequence[int]
    # Whether all ranks must make their calls in one order.
    is_ordered: bool


class _Worker:
    def __init__(
        self,
        weights: Sequence[nn.Parameter],
        flat: torch.Tensor,
        chunks: Sequence[_Chunk],
        links: _Links,
    ) -> None:
        self._weights, self._flat, self._chunks, self._links = weights, flat, chunks, links
        self._gradients = torch.zeros_like(flat)
        sizes = [weight.numel() for weight in weights]
        self._ends = [0, *accumulate(sizes)]
        self._slots = self._gradients.split(sizes)
        for index, (weight, values) in enumerate(zip(weights, flat.split(sizes), strict=True)):
            # Once its gradient is ready, a layer's weight is not needed, so a pull may overwrite
            # it.
            weight.data = values.view_as(weight)
            weight.register_post_accumulate_grad_hook(partial(self._take_gradient, index))
        self._begin()

    def _begin(self) -> None:
        # Set for one step, in which only each chunk's first value is pushed, and nothing is pulled.
        self.no_comm = False
        self._is_ready = [False] * len(self._weights)
        self._ready_count = 0
        self._pushes: list[Any] = []
        self._pulls: list[Any] = []

    def _take_gradient(self, index: int, weight: torch.Tensor) -> None:
        assert weight.grad is not None
        self._slots[index].view_as(weight).copy_(weight.grad)
        weight.grad, self._is_ready[index] = None, True
        while self._ready_count < len(self._weights) and self._is_ready[self._ready_count]:
            self._ready_count += 1
        self._push(self._ends[self._ready_count])

    def _push(self, ready_values: int) -> None:
        """Chunks are sent in order, so that all ranks' calls match."""
        links, chunks = self._links, self._chunks
        while len(self._pulls) < len(chunks):
            chunk = chunks[len(self._pulls)]
            if chunk.span.stop > ready_values:
                return
            gradients, pull = self._gradients[chunk.span], None
            if links.host.size > 1 and not self.no_comm:
                dist.reduce(gradients, links.host.members[0], group=links.host.handle)
            if links.host.rank == 0 and self.no_comm:
                self._pushes.append(dist.isend(gradients[:1], chunk.server, links.push))
            elif links.host.rank == 0:
                self._pushes.append(dist.isend(gradients, chunk.server, links.push))
                pull = dist.irecv(self._flat[chunk.span], chunk.server, links.pull)
            self._pulls.append(pull)

    def zero_unused(self) -> None:
        for slot, is_ready in zip(self._slots, self._is_ready, strict=True):
            if not is_ready:
                slot.zero_()

    def finish(self) -> None:
        self._push(len(self._flat))
        host = self._links.host
        for chunk, pull in zip(self._chunks, self._pulls, strict=True):
            if pull is not None:
                pull.wait()
            if host.size > 1 and not self.no_comm:
                dist.broadcast(self._flat[chunk.span], host.members[0], host.handle)
        for push in self._pushes:
            push.wait()
        self._begin()


class _Server:
    def __init__(
        self,
        case: ServerCase,
        flat: torch.Tensor,
        chunks: Sequence[_Chunk],
        links: _Links,
        workers: int,
    ) -> None:
        self._links, self._workers = links, workers
        self.shards = [flat[chunk.span].clone() for chunk in chunks]
        self.inboxes = [[torch.zeros_like(one) for _ in links.pushers] for one in self.shards]
        self._optimizers = [optimizers(case.optimizer, [[shard]]) for shard in self.shards]
        for shard, inbox in zip(self.shards, self.inboxes, strict=True):
            shard.grad = inbox[0]

    def serve(self, *, updates: bool = True, no_comm: bool = False) -> None:
        """Even with communication off, an update waits until its gradients are ready."""
        links, sends = self._links, []
        receives: Iterable[list[Any]] = (
            [
                dist.irecv(part[:1] if no_comm else part, rank, links.push)
                for part, rank in zip(inbox, links.pushers, strict=True)
            ]
            for inbox in self.inboxes
        )
        # Gloo sends nothing until the receive is posted. NCCL needs the workers' order instead,
        # each push and then its pull; there a wait does not block the host.
        if not links.is_ordered:
            receives = list(receives)
        for index, (shard, arrivals) in enumerate(zip(self.shards, receives, strict=True)):
            for arrival in filter(None, arrivals):
                arrival.wait()
            if updates:
                self._update(index, learn=not no_comm)
            if not no_comm:
                sends += [dist.isend(shard, rank, links.pull) for rank in links.pushers]
        for send in filter(None, sends):
            send.wait()

    def _update(self, index: int, learn: bool) -> None:
        total, *others = self.inboxes[index]
        for other in others:
            total.add_(other)
        # With nothing received, repeated division would produce denormals.
        total.div_(self._workers if learn else 1)
        self._optimizers[index][learn].step()


class ParameterServer(Strategy[ServerCase]):
    def __init__(self, case: ServerCase, peers: Peers) -> None:
        super().__init__(case, peers)
        whole = self.load_unsharded(case, peers)
        self.names = peers.all_gather(in_ready_order(whole, case.precision))[0]
        weights = list(map(whole.model.get_parameter, self.names))
        flat = torch.cat([weight.detach().flatten() for weight in weights])
        workers, links = case.replicas(peers.size), _links(case, peers)
        self._chunks = _chunks(case, flat, range(workers, peers.size))
        self._role: _Worker | _Server
        if peers.rank < workers:
            self._trainable: Trainable = whole
            self._role = _Worker(weights, flat, self._chunks, links)
            self._held = [flat[chunk.span] for chunk in self._chunks]
        else:
            self._chunks = [chunk for chunk in self._chunks if chunk.server == peers.rank]
            self._role = _Server(case, flat, self._chunks, links, workers)
            self._held = self._role.shards

    @classmethod
    def replica_of(cls, case: ServerCase, peers: Peers) -> int | None:
        return peers.rank if peers.rank < case.replicas(peers.size) else None

    def step(self, end_phase: EndPhase = lambda name: None, *, learn: bool = True) -> None:
        self._run_role(learn)

    def forward_backward(self, end_phase: EndPhase) -> torch.Tensor | None:
        """The whole step: a server updates each chunk as it comes, and keeps its gradient."""
        return self._run_role(learn=True)

    def update(self, learn: bool, end_phase: EndPhase) -> None:
        pass

    @contextmanager
    def without_comm(self, no_comm: NoComm) -> Iterator[None]:
        """It turns communication off itself, which costs less than intercepting the calls."""
        yield

    def _run_role(self, learn: bool) -> torch.Tensor | None:
        if isinstance(self._role, _Server):
            self._role.serve(no_comm=not learn)
            return None
        self._role.no_comm = not learn
        loss = self._trainable.loss(self._trainable.model, self.case.precision)
        loss.backward()
        self._role.zero_unused()
        self._role.finish()
        return loss.detach()

    def gradients(self, expected: Mapping[str, torch.Tensor]) -> Gradients:
        if isinstance(self._role, _Server):
            flat = torch.cat([expected[name].flatten() for name in self.names])
            for chunk, inbox in zip(self._chunks, self._role.inboxes, strict=True):
                yield _name_of(chunk), inbox[0], flat[chunk.span]

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return zip(map(_name_of, self._chunks), self._held, strict=True)

    def transfers_alone(self) -> Callable[[], None]:
        role = self._role
        return partial(role.serve, updates=False) if isinstance(role, _Server) else role.finish


def in_ready_order(whole: Trainable, precision: str) -> list[str]:
    """The parameters' names, in the order of one backward pass. Unused parameters come last."""
    trained = {name: one for name, one in whole.model.named_parameters() if one.requires_grad}
    ready: list[str] = []

    def note(name: str, weight: torch.Tensor) -> None:
        ready.append(name)
        weight.grad = None

    hooks = [one.register_post_accumulate_grad_hook(partial(note, n)) for n, one in trained.items()]
    whole.loss(whole.model, precision).backward()
    for hook in hooks:
        hook.remove()
    return list(dict.fromkeys([*ready, *trained]))


def _name_of(chunk: _Chunk) -> str:
    return f"values {chunk.span.start} to {chunk.span.stop}"


def _chunks(case: ServerCase, flat: torch.Tensor, servers: Sequence[int]) -> list[_Chunk]:
    length = -(-len(flat) // len(servers))
    if case.chunk_bytes:
        length = max(case.chunk_bytes // flat.itemsize, 1)
    edges = pairwise([*range(0, len(flat), length), len(flat)])
    return [_Chunk(slice(*edge), servers[n % len(servers)]) for n, edge in enumerate(edges)]


def _links(case: ServerCase, peers: Peers) -> _Links:
    workers, everyone = case.replicas(peers.size), [list(range(peers.size))]
    push, pull = (peers.new_group(everyone, purpose).handle for purpose in ("push", "pull"))
    host, pushers = ProcessGroup([peers.rank], 0, None), list(range(workers))
    servers = list(range(workers, peers.size))
    if case.host_sum:
        hosts = list(ranks_by(peers.hosts[:workers]).values())
        host, pushers = peers.new_group([*hosts, servers]), [ranks[0] for ranks in hosts]
    # NCCL connects a pair at its first send, and blocks the host until both ends get there. In the
    # middle of a step, that can deadlock.
    token = torch.zeros(1, device=peers.device)
    for pusher, server in product(pushers, servers):
        for sender, receiver, group in ((pusher, server, push), (server, pusher, pull)):
            if peers.rank == sender:
                dist.send(token, receiver, group)
            elif peers.rank == receiver:
                dist.recv(token, sender, group)
    return _Links(push, pull, host, pushers, peers.backend.enqueues)


run = partial(run_strategy, ParameterServer)
