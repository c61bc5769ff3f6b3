"""Joins the ranks if some cannot reach each other: two at a time, with control through rank 0."""

import contextlib
import json
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from itertools import count
from typing import Any

import torch
import torch.distributed as dist

from commbench.launch.commands import Start
from commbench.worker.backends.torch_backend import TorchBackend
from commbench.worker.device import select_device
from commbench.worker.peers import Peers, join, meet
from commbench.worker.position import mark_sync_point
from commbench.worker.tcp_probes import FailedProbe, failed_probes

# All attempts of a probe must end before the watchdog's timeout.
PROBE_TIMEOUT_SHARE, MAX_PROBE_WAIT_S = 0.25, 10.0


@dataclass(frozen=True, kw_only=True)
class PairwisePeers(Peers):
    """There is no process group of all ranks. Within `connected`, the default group is a pair."""

    # torch's type stubs lack some of a store's methods.
    store: Any
    wait_s: float
    failed_probes: dict[tuple[int, int], FailedProbe] = field(default_factory=dict)
    _calls: Iterator[int] = field(default_factory=count)

    is_fully_connected = False

    def barrier(self) -> None:
        self.all_gather(None)
        # The store releases the ranks one after the other, which would add to a pair's time.
        if dist.is_initialized():
            self.backend.barrier()

    def all_gather(self, value: Any) -> list[Any]:
        lines = self.store.get(self._share(value)).splitlines()
        return [one for _, one in sorted(map(json.loads, lines))]

    def gather(self, value: Any) -> list[Any]:
        if self.rank == 0:
            return self.all_gather(value)
        self._share(value)
        return []

    def _share(self, value: Any) -> str:
        """Waits for all ranks, and returns the key of their values."""
        mark_sync_point()
        store, call = self.store, next(self._calls)
        store.append(f"{call}/values", json.dumps((self.rank, value)) + "\n")
        if store.add(f"{call}/count", 1) == self.size:
            for name in ("values", "count", "done"):
                store.delete_key(f"{call - 1}/{name}")
            store.set(f"{call}/done", "")
        store.wait([f"{call}/done"])
        return f"{call}/values"

    def gloo_connects(self, pair: Sequence[int] | None) -> bool:
        """Every rank calls this, with its own pair or None."""
        store, done = self._new_store(pair), threading.Event()

        def connect(index: int) -> None:
            with contextlib.suppress(RuntimeError):
                group: Any = dist.ProcessGroupGloo(store, index, 2, timedelta(seconds=self.wait_s))
                group.barrier().wait()
                done.set()

        if pair:
            # While it connects, Gloo waits several times longer than its timeout.
            threading.Thread(target=connect, args=[pair.index(self.rank)], daemon=True).start()
        return bool(pair) and done.wait(self.wait_s)

    @contextlib.contextmanager
    def connected(self, pair: Sequence[int] | None) -> Iterator[None]:
        """Every rank enters this, with its own pair or None."""
        store = self._new_store(pair)
        if pair:
            index, timeout = pair.index(self.rank), self.store.timeout
            bound = self.device if self.backend_name == "nccl" else None
            dist.init_process_group(
                self.backend_name,
                store=store,
                rank=index,
                world_size=2,
                timeout=timeout,
                device_id=bound,
            )
        self.barrier()
        yield
        self.all_gather(None)
        if pair:
            dist.destroy_process_group()

    def _new_store(self, pair: Sequence[int] | None) -> dist.Store:
        return dist.PrefixStore(f"{self._share(None)}/{pair}", self.store)


def join_after_probing(start: Start) -> Peers:
    """The same as `join` if all hosts reach each other."""
    world, host = start.world, start.placement.host
    torch.set_num_threads(world.threads)
    device = select_device(world.device, start.placement.gpu_index)
    peers = PairwisePeers(
        *(start.rank, world.world_size, device, world.backend, None, start.placement),
        backend=TorchBackend(device.index if world.backend == "nccl" else None),
        store=dist.PrefixStore("commbench/pairwise", meet(start)),
        wait_s=min(PROBE_TIMEOUT_SHARE * start.timeout_s, MAX_PROBE_WAIT_S),
    )
    failed = failed_probes(start.rank, host, peers.all_gather, peers.wait_s)
    if not failed:
        return join(start)
    return replace(peers, hosts=peers.all_gather(host), failed_probes=failed)
