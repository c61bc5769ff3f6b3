"""All-reduce as one would time it by hand, under torchrun. Checks nothing, and prints JSON.

Arguments: warm-ups, iterations, then sizes in bytes.
"""

from __future__ import annotations

import json
import sys
import time

import torch
import torch.distributed as dist


def main(warmup: int, iters: int, *sizes: int) -> None:
    dist.init_process_group("gloo")
    slowest_s = {}
    for size in sizes:
        data, times_s = torch.zeros(size // 4), []
        for _ in range(warmup + iters):
            dist.barrier()
            started = time.perf_counter()
            dist.all_reduce(data)
            times_s.append(time.perf_counter() - started)
        slowest = torch.tensor(times_s[warmup:], dtype=torch.float64)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        slowest_s[size] = slowest.tolist()
    if dist.get_rank() == 0:
        print(json.dumps(slowest_s))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
