"""PyTorch's communication hooks for DDP, which compress the gradients."""

# `from __future__ import annotations` would break this file: DDP checks a hook's annotations.

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from commbench.tuning.buckets import power_sgd_rank
from commbench.worker.device import device_of

Reduced = torch.futures.Future[torch.Tensor]
# Averages one bucket over the ranks. DDP references it from C++, where the garbage collector cannot
# see a cycle, so it must not refer to its wrapper: the model would never be freed.
Reduce = Callable[[dist.GradBucket], Reduced]

# PowerSGD sends this many steps uncompressed, so that DDP has rebuilt its buckets by then.
POWER_SGD_PLAIN_STEPS = 2
_HOOKS: dict[str, Callable[[Any, dist.GradBucket], Reduced]] = {
    "none": default_hooks.allreduce_hook,
    "fp16": default_hooks.fp16_compress_hook,
    "bf16": default_hooks.bf16_compress_hook,
}


def reduction(compress: str, backend: str, group: dist.ProcessGroup | None = None) -> Reduce:
    rank = power_sgd_rank(compress)
    if rank is None:
        return partial(_HOOKS[compress], group)
    state = powerSGD_hook.PowerSGDState(group, rank, start_powerSGD_iter=POWER_SGD_PLAIN_STEPS)
    reduce = partial(powerSGD_hook.powerSGD_hook, state)
    # It starts transfers from callbacks, so on Gloo two buckets in flight deadlock.
    return awaited(reduce) if backend == "gloo" else reduce


def awaited(reduce: Reduce) -> Reduce:
    def reduce_and_wait(bucket: dist.GradBucket) -> Reduced:
        # On a host with a GPU, PowerSGD would try to synchronize the CPU as a GPU.
        with device_of(bucket.buffer().device).as_only_device():
            future = reduce(bucket)
            future.wait()
        return future

    return reduce_and_wait


def register(wrapper: DistributedDataParallel, reduce: Reduce) -> None:
    # On CPU builds DDP rejects its bf16 hook by name, although Gloo supports the dtype.
    def hook(state: None, bucket: dist.GradBucket) -> Reduced:
        return reduce(bucket)

    wrapper.register_comm_hook(None, hook)
