"""Two DDP models. The critic steps while the generator's forward pass waits for its backward."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

mode = sys.argv[1]
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
generator, critic = (
    nn.parallel.DistributedDataParallel(
        nn.Sequential(nn.Linear(64, 64), nn.Linear(64, width)), gradient_as_bucket_view=width > 1
    )
    for width in (64, 1)
)
improve, judge = (torch.optim.Adam(model.parameters()) for model in (generator, critic))
torch.manual_seed(1 + rank)
if mode == "unequal":
    generator.module[0].bias.data += rank
with Path(str(rank)).open("w", buffering=1) as log:
    for _ in range(100):
        critic.requires_grad_(True).zero_grad()
        fake = generator(torch.randn(8, 64))
        critic(torch.cat([fake.detach(), torch.randn(8, 64)])).square().mean().backward()
        judge.step()
        generator.zero_grad()
        critic.requires_grad_(False)(fake).mean().backward()
        if mode == "pending":
            generator(torch.randn(8, 64))
        if mode == "kept":
            gradients = [one.grad for one in generator.parameters()]
        improve.step()
        weights = (*generator.parameters(), *critic.parameters())
        print(sum(one.double().sum().item() for one in weights), file=log)
dist.barrier()
# Gloo's threads can abort a process that is shutting down.
os._exit(0)
