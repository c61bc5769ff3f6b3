"""An ordinary training script that knows nothing of commbench, with optional faults."""

import argparse
import contextlib
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser()
parser.add_argument("--strategy", choices=("ddp", "fsdp"), default="ddp")
parser.add_argument("--device", default="cpu")
parser.add_argument("--cap", type=float)
parser.add_argument("--steps", type=int, default=10**6)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--sync-every-pass", action="store_true")
for name, default in (("layers", 8), ("width", 512), ("batch", 128)):
    parser.add_argument(f"--{name}", type=int, default=default)
parser.add_argument("--late-s", type=float, default=0.0, help="The last rank's delay per step.")
parser.add_argument("--late-in", choices=("loader", "host"), default="host")
parser.add_argument("--crash-at", type=int)
parser.add_argument("--history", type=Path, help="Gets rank 0's clock and loss after each step.")
args, _ = parser.parse_known_args()

if args.device != "cpu":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
dist.init_process_group("gloo" if args.device == "cpu" else "nccl")
rank = dist.get_rank()
late_s = args.late_s if rank == dist.get_world_size() - 1 else 0.0


class Batches(Dataset[torch.Tensor]):
    def __len__(self) -> int:
        return int(args.steps * args.accumulate)

    def __getitem__(self, index: int) -> torch.Tensor:
        if late_s and args.late_in == "loader":
            time.sleep(late_s)
        return torch.randn(args.batch, args.width)


torch.manual_seed(0)
blocks = [nn.Sequential(nn.Linear(args.width, args.width), nn.Tanh()) for _ in range(args.layers)]
model: nn.Module = nn.Sequential(*blocks, nn.Dropout(0.1)).to(args.device)
if args.strategy == "fsdp":
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(args.device, (dist.get_world_size(),))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
else:
    model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=args.cap)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.9)
torch.manual_seed(1 + rank)

for index, batch in enumerate(DataLoader(Batches(), batch_size=None), start=1):
    if late_s and args.late_in == "host":
        time.sleep(late_s)
    if index == args.crash_at:
        raise ValueError("the script's own mistake")
    is_last = index % args.accumulate == 0
    skips_sync = not (is_last or args.sync_every_pass)
    with model.no_sync() if skips_sync else contextlib.nullcontext():  # type: ignore[operator]
        inputs = batch.to(args.device)
        loss = (model(inputs) - inputs).square().mean()
        loss.backward()
    if is_last:
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if args.history and rank == 0:
            with args.history.open("a") as log:
                print(time.perf_counter(), loss.item().hex(), file=log)
dist.barrier()
# Gloo's threads can abort a process that is shutting down.
os._exit(0)
