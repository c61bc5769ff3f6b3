"""A small transformer under several kinds of parallelism, with optional mistakes.

Its arguments are words: first ddp, fsdp, tp, tp-fsdp, pipeline or experts, and then any of those
that `has` asks for below. With $HISTORY, rank 0 writes its clock and its loss after each step.
"""

import contextlib
import gc
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset

KIND, *WORDS = sys.argv[1:]
has = WORDS.__contains__
WIDTH = 64 if has("tiny") else 256
VOCABULARY, LAYERS, BATCH, LENGTH = 512, 4, 4, 64
dist.init_process_group("gloo")
RANK, RANKS = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
Step = Callable[[torch.Tensor, bool], torch.Tensor]


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 6 * WIDTH), nn.Linear(6 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> Any:
        return x + self.down(functional.gelu(self.up(self.norm(x))))


def loss_of(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())


def backward(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    loss = loss_of(model(tokens), tokens)
    scaler.scale(loss * (torch.inf if has("overflow") and step % 3 == 0 else 1)).backward()
    return loss


def ddp(model: nn.Sequential) -> Step:
    if has("own-reduction"):

        def reduced_by_hand(tokens: torch.Tensor, is_last: bool) -> torch.Tensor:
            loss = backward(model, tokens)
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad)
            return loss

        return reduced_by_hand
    if has("buffers"):
        model.register_buffer("mask", torch.ones(2048, 2048))
    wrapped = nn.parallel.DistributedDataParallel(
        model,
        bucket_cap_mb=1000 if has("one-bucket") else 1,
        broadcast_buffers=not has("fixed"),
        find_unused_parameters=has("find-unused"),
    )

    def train(tokens: torch.Tensor, is_last: bool) -> torch.Tensor:
        with wrapped.no_sync() if has("fixed") and not is_last else contextlib.nullcontext():
            return backward(wrapped, tokens)

    return train


def sharded(model: Any) -> Step:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import parallel

    tp = 1 if KIND == "fsdp" else 2
    mesh = init_device_mesh("cpu", (RANKS // tp, tp), mesh_dim_names=("dp", "tp"))
    policy = MixedPrecisionPolicy(reduce_dtype=None if has("float32") else torch.bfloat16)
    settings: dict[str, Any] = {"mesh": mesh["dp"], "mp_policy": policy}
    for layer in model[1:-1]:
        if tp > 1:
            plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
            parallel.parallelize_module(layer, mesh["tp"], plan)
        if KIND != "tp":
            fully_shard(layer, reshard_after_forward=has("reshard"), **settings)
    if KIND != "tp":
        fully_shard(model, **settings)

    def train(tokens: torch.Tensor, is_last: bool) -> torch.Tensor:
        if has("fixed"):
            model.set_requires_gradient_sync(is_last)
            model.set_reshard_after_backward(is_last)
        return backward(model, tokens)

    return train


def pipeline(model: nn.Sequential) -> Step:
    from torch.distributed import pipelining

    cut = 1 if has("uneven-stages") else 1 + LAYERS // 2
    del model[slice(cut) if RANK else slice(cut, None)]
    stage = pipelining.PipelineStage(model, RANK, 2, torch.device("cpu"))
    schedule = pipelining.ScheduleGPipe(stage, 2 if has("few-microbatches") else 4, loss_of)

    def train(tokens: torch.Tensor, is_last: bool) -> torch.Tensor:
        tokens = tokens.repeat(4, 1)
        schedule.step(target=tokens) if RANK else schedule.step(tokens)
        return torch.zeros(())

    return train


def experts(model: nn.Sequential) -> Step:
    from torch.distributed._functional_collectives import all_to_all_single_autograd as exchange

    group = dist.new_group(group_desc="expert_parallel")

    def train(tokens: torch.Tensor, is_last: bool) -> torch.Tensor:
        x = model[0](tokens.repeat(4, 1)).flatten(0, 1)
        to_last = round(len(x) * (0.9 if has("uneven-experts") else 0.5))
        sent = [len(x) - to_last, to_last]
        for layer in list(model)[1:3]:
            x = exchange(
                layer(exchange(x, [sent[RANK]] * 2, sent, group)), sent, [sent[RANK]] * 2, group
            )
        loss: torch.Tensor = x.square().mean()
        loss.backward()
        return loss

    return train


class Batches(IterableDataset[torch.Tensor]):
    def __iter__(self) -> Iterator[torch.Tensor]:
        lengths = random.Random(os.getppid() + (0 if has("fixed") else RANK))
        while True:
            time.sleep(0.15 if has("slow-loader") else 0)
            length = lengths.choice([16, 64, 256]) if has("uneven-lengths") else LENGTH
            yield torch.randint(VOCABULARY, (BATCH, length))


layers = (Layer() for _ in range(LAYERS))
net = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))
train = {"ddp": ddp, "pipeline": pipeline, "experts": experts}.get(KIND, sharded)(net)
optimizer = torch.optim.AdamW(net.parameters(), 1e-4, foreach=False)
scaler = torch.amp.GradScaler("cpu", enabled=has("overflow"))
clutter = [{"key": [number]} for number in range(400_000 * has("garbage"))]
torch.manual_seed(0 if KIND in ("tp", "pipeline") else RANK)
batches, passes = iter(DataLoader(Batches(), batch_size=None)), 3 if has("accumulate") else 1

for step in range(1, 1 + int(os.environ.get("STEPS", 10**6))):
    is_own_turn = step % RANKS == RANK
    if (has("late") and RANK == RANKS - 1) or (has("late-in-turn") and is_own_turn):
        time.sleep(0.25)
    if has("garbage") and is_own_turn:
        gc.collect()
    for number in range(1, passes + 1):
        loss = train(next(batches), number == passes)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if RANK == 0 and (history := os.environ.get("HISTORY")):
        with Path(history).open("a") as log:
            print(time.perf_counter(), float(loss.item()).hex(), file=log)
    for _ in range(80 if has("metrics") else 0):
        dist.all_reduce(torch.ones(()))
    if has("checkpoint") and step % 4 == 0 and RANK == 0:
        time.sleep(1)
dist.barrier()
# Gloo's threads can abort a process that is shutting down.
os._exit(0)
