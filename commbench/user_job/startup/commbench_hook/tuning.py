"""Times bucket caps in turns, by constructing the script's DDP wrappers again in place."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .rank import JobError, Rank, Task
from .recording import record

TIMED_STEPS = 3
_construct = DistributedDataParallel.__init__
_PARAMETERS = inspect.signature(_construct)
# What the script passed to each of its wrappers.
_arguments: WeakKeyDictionary[DistributedDataParallel, dict[str, Any]] = WeakKeyDictionary()


def remember_wrappers() -> None:
    @functools.wraps(_construct)
    def construct(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        _construct(self, *args, **kwargs)
        _, *given = _PARAMETERS.bind(self, *args, **kwargs).arguments.items()
        _arguments[self] = dict(given)

    DistributedDataParallel.__init__ = construct  # type: ignore[method-assign]


def tune(rank: Rank) -> Task:
    wrappers = list(_arguments)
    _check(rank, wrappers)
    yield from record(rank)
    if rank.joined < rank.world_size:
        raise JobError("tune must start the command of every host, because all ranks take part.")
    given = _arguments[wrappers[0]]
    dynamo = sys.modules.get("torch._dynamo.utils")
    about = {
        "rank": rank.described(),
        "cap_mb": given.get("bucket_cap_mb_list") or given.get("bucket_cap_mb"),
        "size_bytes": sum(one.nbytes for one in wrappers[0].parameters() if one.requires_grad),
        "is_compiled": bool(dynamo and dynamo.counters["stats"]["unique_graphs"]),
    }
    # Each turn has the arguments that differ from the script's. No turns end the task.
    turns = rank.ask_together("profiled", about)
    while turns:
        timed = []
        for changes in turns:
            for wrapper in wrappers:
                _reconstruct(wrapper, changes)
            # DDP rebuilds its buckets in the second step, or the third with a static graph.
            for _ in range(3 if any(one.static_graph for one in wrappers) else 2):
                yield
            start = rank.device.now()
            for _ in range(TIMED_STEPS):
                yield
            time_s = rank.device.seconds(start, rank.device.now()) / TIMED_STEPS
            buckets = wrappers[0].reducer._get_zeros_like_grad_buckets()
            timed.append({"time_s": time_s, "bucket_bytes": [b.buffer().nbytes for b in buckets]})
            del buckets
        turns = rank.ask_together("timed", timed)
    rank.await_others("tuned")


def _check(rank: Rank, wrappers: list[DistributedDataParallel]) -> None:
    if not wrappers:
        raise JobError(
            "The script does not use DistributedDataParallel, so it has no bucket size to tune. "
            "commbench profile works for FSDP and other strategies."
        )
    if rank.world_size == 1:
        raise JobError("tune needs 2 ranks or more: a single rank sends nothing.")
    for wrapper in wrappers:
        for name in ("mixed_precision", "delay_all_reduce_named_params"):
            if _arguments[wrapper].get(name):
                raise JobError(f"tune cannot change the buckets of DDP with {name}.")
        states = [state for _, state in wrapper._comm_hooks]
        is_built_in = wrapper._get_ddp_logging_data().get("comm_hook") and not states
        if is_built_in or not all(
            one is None or isinstance(one, dist.ProcessGroup) for one in states
        ):
            raise JobError(
                "tune cannot change the buckets of this script: its communication hook is built "
                "in, or keeps state for each bucket."
            )


def _reconstruct(wrapper: DistributedDataParallel, changes: dict[str, Any]) -> None:
    """The script keeps its reference to the wrapper, and the wrapper its hooks and its mode."""
    arguments: dict[str, Any] = _arguments[wrapper] | {"static_graph": wrapper.static_graph}
    if changes:
        arguments.pop("bucket_cap_mb_list", None)
    if "init_sync" in _PARAMETERS.parameters:
        arguments["init_sync"] = False
    names = *vars(torch.nn.Module()), "require_backward_grad_sync"
    kept, comm_hooks = {name: getattr(wrapper, name) for name in names}, wrapper._comm_hooks
    wrapper._remove_autograd_hooks()
    # Frees the old buckets before the new ones are allocated.
    del wrapper.reducer, wrapper.logger
    _construct(wrapper, **arguments | changes)
    vars(wrapper).update(kept)
    for hook, state in comm_hooks:
        wrapper.register_comm_hook(state, hook)
