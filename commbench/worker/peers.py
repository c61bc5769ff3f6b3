"""Joins the other ranks, and exchanges small values with them as JSON, never as pickles."""

from __future__ import annotations

import json
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from commbench.spec.job import Job

# The launcher's watchdog should fire first: it can say which rank is stuck.
TIMEOUT_MARGIN_S = 10


@dataclass(frozen=True)
class Peers:
    rank: int
    size: int
    device: torch.device
    backend: str
    # A Gloo group for bookkeeping; None where the measured group is one already.
    control: dist.ProcessGroup | None

    def barrier(self) -> None:
        if self.backend == "nccl":
            dist.barrier(device_ids=[self.device.index])
        else:
            dist.barrier()

    def share(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        mine = self._padded(value)
        parts = [torch.empty_like(mine) for _ in range(self.size)]
        dist.all_gather(parts, mine, group=self.control)
        return [json.loads(part.numpy().tobytes()) for part in parts]

    def collect(self, value: Any) -> list[Any]:
        """Every rank's value on rank 0; an empty list on the others."""
        mine = self._padded(value)
        parts = [torch.empty_like(mine) for _ in range(self.size if self.rank == 0 else 0)]
        dist.gather(mine, parts or None, dst=0, group=self.control)
        return [json.loads(part.numpy().tobytes()) for part in parts]

    def first_problem(self, problem: str | None) -> str | None:
        """The problem of the lowest rank that has one, so that all ranks act alike."""
        found = ((rank, text) for rank, text in enumerate(self.share(problem)) if text)
        return next((f"rank {rank}: {text}" for rank, text in found), None)

    def _padded(self, value: Any) -> torch.Tensor:
        text = json.dumps(value).encode()
        lengths = [torch.zeros(1, dtype=torch.int64) for _ in range(self.size)]
        dist.all_gather(lengths, torch.tensor([len(text)]), group=self.control)
        longest = max(int(length) for length in lengths)
        return torch.frombuffer(bytearray(text.ljust(longest)), dtype=torch.uint8)


def join_local(job: Job) -> Peers:
    world = job.task.world
    torch.set_num_threads(world.threads)
    device = torch.device("cpu")
    if world.device == "cuda":
        device = torch.device("cuda", job.rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    timeout = timedelta(seconds=job.task.sampling.timeout_s + TIMEOUT_MARGIN_S)
    store = dist.FileStore(str(job.meeting_folder / "store"), world.world_size)
    store.set_timeout(timeout)
    dist.init_process_group(
        world.backend, store=store, rank=job.rank, world_size=world.world_size, timeout=timeout
    )
    control = None if world.backend == "gloo" else dist.new_group(backend="gloo", timeout=timeout)
    return Peers(job.rank, world.world_size, device, world.backend, control)
