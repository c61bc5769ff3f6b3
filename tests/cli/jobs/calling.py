"""Makes every kind of call in each step, in a loop with an inner loop: calling.py STEPS."""

import os
import sys
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

dist.init_process_group("gloo")
rank = dist.get_rank()
dist.new_group([0])
both = dist.new_group([0, 1], group_desc="mesh_tp")
critic, generator = (torch.nn.Linear(4, 4) for _ in range(2))
of_critic, of_generator = (torch.optim.SGD(one.parameters(), 0.1) for one in (critic, generator))
scaler = torch.amp.GradScaler("cpu")

for step in range(1, int(sys.argv[1]) + 1):
    for _ in range(3):
        critic(torch.ones(4)).sum().backward()
        of_critic.step()
    dist.reduce_scatter_tensor(torch.empty(8), torch.ones(16))
    dist.all_gather([torch.empty(3), torch.empty(3)], torch.ones(3))
    functional.all_reduce(torch.ones(5, dtype=torch.float64), "sum", both).wait()
    dist.all_to_all_single(
        torch.empty(18 if rank else 2), torch.ones(10), [9 if rank else 1] * 2, [1, 9]
    )
    dist.send(torch.ones(7), 1) if rank == 0 else dist.recv(torch.empty(7), 0)
    scaler.scale(generator(torch.ones(4)).sum() * (torch.inf if step == 4 else 1)).backward()
    scaler.step(of_generator)
    scaler.update()
    of_generator.zero_grad()
    time.sleep(0.25 * (step == 11))
dist.barrier()
os._exit(0)
