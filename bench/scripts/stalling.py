"""stalling.py HISTORY STEPS [hangs]: steps of 200 ms, after which rank 1 may hang.

Each step uses 200 ms of its thread's CPU time in Python, however fast the core is at the moment.
So whatever else takes the core or the GIL makes the step longer.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

history, steps, *hangs = sys.argv[1:]
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
ends: list[float] = []
for _ in range(int(steps)):
    until_s = time.thread_time() + 0.2
    while time.thread_time() < until_s:
        sum(range(1000))
    if hangs and dist.get_rank() == 1 and len(ends) == int(steps) - 1:
        Path(history).write_text(json.dumps(ends))
        time.sleep(100)
    model(torch.ones(64)).sum().backward()
    optimizer.step()
    ends.append(time.time())
if dist.get_rank() == 0:
    Path(history).write_text(json.dumps(ends))
dist.barrier()
# Gloo's threads can abort a process that is shutting down.
os._exit(0)
