"""A DDP job in which rank 1 skips the update of the step that the first argument names."""

import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(1, 100):
    model(torch.ones(4, 8)).sum().backward()
    time.sleep(0.02)
    if (dist.get_rank(), step) != (1, int(sys.argv[1])):
        optimizer.step()
