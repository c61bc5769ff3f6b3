"""One of two ranks on which commbench's loop and a bare one take turns. Rank 0 prints JSON.

Launches differ by far more than the harness may cost, so both loops must share their processes.
"""

from __future__ import annotations

import json
import sys
import time

from commbench.benchmarks.collectives.case import CollectiveCase
from commbench.core.world import World
from commbench.host.topology import local_placements
from commbench.launch.commands import Start
from commbench.worker.affinity import place_rank

BLOCK = 10
SECONDS_PER_SIZE = 12


def main(folder: str, rank: int, *sizes: int) -> None:
    world, placement = (
        World("gloo", "cpu", 2, True, 1),
        local_placements("host", "lo", 2, (), ())[rank],
    )
    place_rank(placement, world)
    import numpy as np
    import torch
    import torch.distributed as dist

    from commbench.benchmarks.collectives.workload import CollectiveWorkloads
    from commbench.worker.device import device_of
    from commbench.worker.loop import Measured, TimingLoop, collector_paused
    from commbench.worker.peers import join

    peers = join(Start(world, rank, placement, {}, 60, folder))
    loop = TimingLoop(peers, device_of(peers.device), lambda phase, done: None)
    medians_s = {}
    for size in sizes:
        case = CollectiveCase(benchmark="allreduce", size_bytes=size, dtype="float32", op="sum")
        workloads = CollectiveWorkloads([case], peers).build(loop.typical_s)
        data, ends_at = torch.zeros(size // 4), time.monotonic() + SECONDS_PER_SIZE
        measured = Measured()
        bare: list[float] = []
        while all(peers.all_gather(time.monotonic() < ends_at)):
            with collector_paused():
                for _ in range(BLOCK):
                    loop.round(workloads, [measured])
            peers.all_gather(None)
            for _ in range(BLOCK):
                dist.barrier()
                started = time.perf_counter()
                dist.all_reduce(data)
                bare.append(time.perf_counter() - started)
        ours = measured.samples["time_s"]
        medians_s[size] = np.median(np.max(peers.all_gather([ours, bare]), axis=0), axis=1).tolist()
    if rank == 0:
        print(json.dumps(medians_s))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
