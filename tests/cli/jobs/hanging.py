"""Ranks in TP and DP groups, one of which has the fault named by the first argument in step 8."""

import ctypes
import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

FAULT, CULPRIT, TIMEOUT_S = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
timeout = timedelta(seconds=TIMEOUT_S)
dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
pairs = [dist.new_group([n, n + 1], group_desc="tp") for n in range(0, size, 2)]
weight = torch.zeros(64, requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=1)


def fetch_batch(fault):
    if fault == "stuck":
        time.sleep(600)
    if fault == "slow":
        time.sleep(0.8 * TIMEOUT_S)
    if fault == "gil":
        ctypes.PyDLL(None).sleep(600)
    if fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    return torch.ones(64)


def train(step):
    if step == 7:
        # Only now, because a busy machine can take long to start the ranks and the profiler.
        for group in (dist.group.WORLD, pairs[rank // 2]):
            dist.distributed_c10d._set_pg_timeout(timeout, group)
    fault = FAULT if (rank, step) == (CULPRIT, 8) else None
    batch = fetch_batch(fault)
    if rank % 2:
        dist.send(batch, rank - 1)
    else:
        dist.recv(batch, rank + 1)
    dist.all_reduce(batch, group=pairs[rank // 2])
    dist.all_reduce(batch)
    optimizer.step()


for step in range(1, 8 if (FAULT, rank) == ("short", CULPRIT) else 13):
    train(step)
dist.barrier(pairs[rank // 2])
os._exit(0)
