"""Planted in Gloo's ranks: imposes what NCCL does differently, and records the order of calls."""

import json
import os
import re
import time
from datetime import timedelta

import torch
import torch.distributed as dist

BLOCKED_S = 20


def impose(around):
    """Returns a function that gives this rank's calls so far."""
    transfers, connected, batches = [], set(), []
    # As for parameters on a GPU.
    optimizer = vars(torch.optim)["Optimizer"].__init__.__globals__
    optimizer["_get_foreach_kernels_supported_devices"] = lambda: ["cpu"]

    def add(group, sender, receiver):
        ranks = dist.get_process_group_ranks(group)
        part = [group.group_name, bool(batches), ranks[sender], ranks[receiver]]
        if batches:
            batches[-1].append(part)
            return
        transfers.append((time.time_ns(), [part]))
        # The first unbatched call of a pair creates a communicator, and blocks until both make it.
        if (pair := f"{group.group_name}/{sorted((sender, receiver))}") not in connected:
            connected.add(pair)
            store = dist.distributed_c10d._get_default_store()
            store.set(f"{pair}/{group.rank()}", "")
            store.wait([f"{pair}/{sender}", f"{pair}/{receiver}"], timedelta(seconds=BLOCKED_S))

    @around(dist.ProcessGroup, "send")
    def _(real, group, tensors, peer, tag):
        add(group, group.rank(), peer)
        return real(group, tensors, peer, tag)

    @around(dist.ProcessGroup, "recv")
    def _(real, group, tensors, peer, tag):
        add(group, peer, group.rank())
        return real(group, tensors, peer, tag)

    @around(dist, "batch_isend_irecv")
    def _(real, operations):
        batches.append([])
        transfers.append((time.time_ns(), batches[-1]))
        try:
            return real(operations)
        finally:
            batches.pop()

    def calls():
        record = json.loads(torch._C._distributed_c10d._dump_fr_trace_json(True, False))
        entries = record["entries"]
        assert len(entries) < int(os.environ["TORCH_FR_BUFFER_SIZE"])
        members = {
            name: dist.get_process_group_ranks(group)
            for group, name in dist.distributed_c10d._world.pg_names.items()
        }
        collectives = [
            (one["time_created_ns"], {"group": name, "ranks": members[name]})
            for one in entries
            # A recent torch records Gloo's sends and receives too.
            if not re.search("send|recv", one["profiling_name"])
            for name in one["process_group"][:1]
        ]
        return [call for _, call in sorted(collectives + transfers, key=lambda timed: timed[0])]

    return calls
