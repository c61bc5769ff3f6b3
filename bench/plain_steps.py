"""One of two ranks on which commbench's step and a plain script's take turns. Rank 0 prints JSON.

Arguments: a folder to meet in, the rank, one of ddp, fsdp, pp and tp, and a Llama's name or folder.
"""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable
from typing import Any

from commbench.core.world import World
from commbench.host.topology import local_placements
from commbench.launch.commands import Start
from commbench.worker.affinity import place_rank

ROUNDS, SEQ, MICROBATCHES = 12, 128, 2
Step = Callable[[], object]


def our_step(kind: str, name: str, peers: Any) -> Step:
    from commbench.benchmarks.ddp.spec import DdpCase
    from commbench.benchmarks.ddp.training import Trainer
    from commbench.benchmarks.fsdp.spec import FsdpCase
    from commbench.benchmarks.fsdp.workload import FullySharded
    from commbench.benchmarks.three_d.spec import ThreeDCase
    from commbench.benchmarks.three_d.workload import ThreeD

    shape: dict[str, Any] = {"model": f"hf:{name}", "seq": SEQ}
    if kind == "ddp":
        case = DdpCase(benchmark="ddp-step", chunking="default", **shape)
        wrapper = (trainer := Trainer(case, peers)).wrap(case)
        return lambda: trainer.step(wrapper)
    if kind == "fsdp":
        return FullySharded(FsdpCase(benchmark="fsdp-step", **shape), peers).step
    layout: dict[str, Any] = {"tp": 2}
    if kind == "pp":
        layout = {"pp": 2, "schedule": "1f1b", "microbatches": MICROBATCHES, "batch": MICROBATCHES}
    return ThreeD(ThreeDCase(benchmark="3d-step", **shape, **layout), peers).step


def plain_step(kind: str, name: str, rank: int) -> Step:
    import torch
    import transformers
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, parallel

    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(name, use_cache=False)
    model: Any = transformers.LlamaForCausalLM(config)
    tokens, mesh = torch.randint(config.vocab_size, (1, SEQ)), init_device_mesh("cpu", (2,))
    if kind == "pp":
        return plain_pipeline(model, torch.randint(config.vocab_size, (MICROBATCHES, SEQ)), rank)
    if kind == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif kind == "fsdp":
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=module is not model)
    else:
        styles = {"colwise": parallel.ColwiseParallel, "rowwise": parallel.RowwiseParallel}
        plan = {f"model.{key}": styles[way]() for key, way in config.base_model_tp_plan.items()}
        plan["lm_head"] = parallel.ColwiseParallel(output_layouts=Replicate())
        parallel.parallelize_module(model, mesh, plan)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def step() -> None:
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def plain_pipeline(model: Any, tokens: Any, rank: int) -> Step:
    import torch
    import torch.distributed as dist
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    base, half = model.model, len(model.model.layers) // 2
    base.layers = base.layers[half:] if rank else base.layers[:half]
    base.norm = base.norm if rank else torch.nn.Identity()

    class Stage(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.part = model if rank else base

        def forward(self, given: Any) -> Any:
            return self.part(inputs_embeds=given).logits if rank else self.part(given)[0]

    def loss(logits: Any, labels: Any) -> Any:
        return model.loss_function(logits, labels, logits.shape[-1])

    stage = Stage()
    schedule = Schedule1F1B(PipelineStage(stage, rank, 2, torch.device("cpu")), MICROBATCHES, loss)
    optimizer = torch.optim.SGD(stage.parameters(), lr=1e-4)

    def step() -> None:
        schedule.step(*[tokens][rank:], target=tokens if rank else None, return_outputs=False)
        if model.config.tie_word_embeddings:
            dist.all_reduce(base.embed_tokens.weight.grad)
        optimizer.step()
        optimizer.zero_grad()

    return step


def main(folder: str, rank: int, kind: str, name: str) -> None:
    world = World("gloo", "cpu", 2, True, 1)
    placement = local_placements("host", "lo", 2, (), ())[rank]
    place_rank(placement, world)
    import torch.distributed as dist

    from commbench.worker.peers import join

    peers = join(Start(world, rank, placement, {}, 600, folder))
    steps = our_step(kind, name, peers), plain_step(kind, name, rank)
    times_s: list[list[float]] = [[], []]
    for number in range(-2, ROUNDS):
        for which in (number % 2, 1 - number % 2):
            dist.barrier()
            started = time.perf_counter()
            steps[which]()
            slowest_s = max(peers.all_gather(time.perf_counter() - started))
            times_s[which] += [slowest_s] * (number >= 0)
    if rank == 0:
        print(json.dumps(times_s))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), *sys.argv[3:])
