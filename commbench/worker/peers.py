"""Joins the other ranks, and exchanges small values with them as JSON, never as pickles."""

import json
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from commbench.core.backends import EXTRAS, MPI
from commbench.core.nccl_debug import DebugLine
from commbench.host.topology import Placement
from commbench.launch.commands import Start
from commbench.launch.launcher import LOOPBACK
from commbench.worker import nccl_log
from commbench.worker.backends.backend import Backend, ProcessGroup
from commbench.worker.backends.torch_backend import TorchBackend
from commbench.worker.device import select_device
from commbench.worker.position import count_calls_of, mark_sync_point

# The watchdog should time out first, because it can say which rank is stuck.
TIMEOUT_MARGIN_S = 10
# Importing torch can take arbitrarily long. The watchdog ends a wait that has no progress.
_IMPORT_WAIT = timedelta(days=1)
_stores: list[dist.Store] = []


@dataclass(frozen=True)
class Peers:
    rank: int
    size: int
    device: torch.device
    backend_name: str
    # A Gloo group for control messages; None if the default group uses Gloo.
    control: dist.ProcessGroup | None
    placement: Placement = field(default_factory=lambda: Placement(""))
    backend: Backend = field(default_factory=TorchBackend)
    store: dist.Store | None = None
    # Each rank's host.
    hosts: Sequence[str] = ()
    # What NCCL logged while it connected.
    nccl_lines: tuple[DebugLine, ...] = ()
    _groups: dict[Hashable, ProcessGroup] = field(default_factory=dict)

    # Whether every rank has a connection to every other.
    is_fully_connected: ClassVar[bool] = True

    def barrier(self) -> None:
        """The barrier before a sample."""
        mark_sync_point()
        self.backend.barrier()

    @property
    def world(self) -> ProcessGroup:
        return ProcessGroup(range(self.size), self.rank, None)

    def new_group(self, groups: Sequence[Sequence[int]], purpose: str = "") -> ProcessGroup:
        """This rank's own of `groups`. Every rank must make the first call with the same ones.

        The same groups for another `purpose` get connections of their own.
        """
        key = purpose, *map(tuple, groups)
        if key not in self._groups:
            members = next(group for group in groups if self.rank in group)
            mark_sync_point()
            own = self.backend.split(groups)
            # NCCL connects at a group's first call, which all of its ranks must make.
            self.backend.barrier(own)
            self._groups[key] = ProcessGroup(members, members.index(self.rank), own)
        return self._groups[key]

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        mine = self._padded(value)
        parts = [torch.empty_like(mine) for _ in range(self.size)]
        dist.all_gather(parts, mine, group=self.control)
        return [json.loads(part.numpy().tobytes()) for part in parts]

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value on rank 0; an empty list on the others."""
        mine = self._padded(value)
        parts = [torch.empty_like(mine) for _ in range(self.size if self.rank == 0 else 0)]
        dist.gather(mine, parts or None, dst=0, group=self.control)
        return [json.loads(part.numpy().tobytes()) for part in parts]

    def first_problem(self, problem: str | None) -> tuple[int, str] | None:
        """The lowest rank that has one, and its text, so that all ranks act alike."""
        found = enumerate(self.all_gather(problem))
        return next(((rank, f"rank {rank}: {text}") for rank, text in found if text), None)

    def _padded(self, value: Any) -> torch.Tensor:
        mark_sync_point()
        text = json.dumps(value).encode()
        lengths = [torch.zeros(1, dtype=torch.int64) for _ in range(self.size)]
        dist.all_gather(lengths, torch.tensor([len(text)]), group=self.control)
        longest = max(int(length) for length in lengths)
        return torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)


def join(start: Start) -> Peers:
    if start.world.backend != "nccl":
        return _connect(start)
    with nccl_log.recording():
        peers = _connect(start)
    own = (replace(one, host=start.placement.host) for one in nccl_log.debug_lines())
    return replace(peers, nccl_lines=tuple(own))


def meet(start: Start) -> dist.Store:
    """Waits until all ranks have reached rank 0's store. A later call returns the same store."""
    if not _stores:
        mark_sync_point()
        _stores.append(store := _store(start, _IMPORT_WAIT))
        if store.add("commbench/ready", 1) == start.world.world_size:
            store.set("commbench/all-ready", "")
        store.wait(["commbench/all-ready"])
        store.set_timeout(timedelta(seconds=start.timeout_s + TIMEOUT_MARGIN_S))
    return _stores[0]


def _connect(start: Start) -> Peers:
    world = start.world
    torch.set_num_threads(world.threads)
    device = select_device(world.device, start.placement.gpu_index)
    timeout = timedelta(seconds=start.timeout_s + TIMEOUT_MARGIN_S)
    store = meet(start)
    mark_sync_point()
    size, on_nccl = world.world_size, world.backend == "nccl"
    backend = "nccl" if on_nccl else "gloo"
    # From torch 2.15, NCCL ignores set_device, and would guess the GPU from the rank.
    bound = device if on_nccl else None
    dist.init_process_group(
        backend, store=store, rank=start.rank, world_size=size, timeout=timeout, device_id=bound
    )
    control = dist.new_group(backend="gloo", timeout=timeout) if on_nccl else None
    for group in filter(None, (dist.group.WORLD, control)):
        count_calls_of(group)
    torch_backend = TorchBackend(device.index if on_nccl else None, timeout)
    peers = Peers(
        start.rank, size, device, world.backend, control, start.placement, torch_backend, store
    )
    peers = replace(peers, hosts=peers.all_gather(start.placement.host))
    if world.backend in EXTRAS:
        peers = replace(peers, backend=_optional_backend(start, peers))
    # NCCL opens its channels at the first call, so a failure is then part of the joining phase.
    peers.barrier()
    return peers


def _optional_backend(start: Start, peers: Peers) -> Backend:
    if start.world.backend == MPI:
        from commbench.worker.backends.mpi_backend import MpiBackend

        return MpiBackend(peers.rank, peers.size)
    from commbench.worker.backends.jax_backend import JaxBackend

    one_host = len(set(peers.hosts)) == 1
    rank_0 = LOOPBACK if one_host or isinstance(start.store, str) else start.store.host
    return JaxBackend(peers.rank, peers.size, rank_0, one_host, peers.all_gather)


def _store(start: Start, timeout: timedelta) -> dist.Store:
    size, address = start.world.world_size, start.store
    if isinstance(address, str):
        store = dist.FileStore(f"{address}/store", size)
        store.set_timeout(timeout)
        return store
    return dist.TCPStore(
        address.host,
        address.port,
        size,
        is_master=start.rank == 0,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=address.listening_fd,
        # In torch 2.4, only the older server accepts a socket that is already listening.
        use_libuv=False,
    )
