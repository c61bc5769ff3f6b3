"""Follows the passes of the script's DDP wrappers, and constructs a wrapper again in place."""

from __future__ import annotations

import functools
import gc
import inspect
import sys
import warnings
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .rank import JobError

_construct = DistributedDataParallel.__init__
_PARAMETERS = inspect.signature(_construct)
# What the constructor would reset, beside the attributes of every module.
_KEPT = ("require_backward_grad_sync", "require_forward_param_sync", "_ddp_sink_clone")
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_wrappers: WeakKeyDictionary[DistributedDataParallel, Wrapper] = WeakKeyDictionary()
_models: WeakSet[DistributedDataParallel] = WeakSet()


def note_models() -> None:
    """`watch` does more, which only `tune` needs."""

    @functools.wraps(_construct)
    def construct(ddp: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        _construct(ddp, *args, **kwargs)
        _models.add(ddp)

    kind: Any = DistributedDataParallel
    kind.__init__ = construct


def is_ddp_used() -> bool:
    return bool(_models or _wrappers)


class Wrapper:
    def __init__(self, ddp: DistributedDataParallel, arguments: dict[str, Any]) -> None:
        self._ddp = ref(ddp)
        # What the script passed. The mesh would be applied to the module a second time.
        self.arguments = arguments | {"process_group": ddp.process_group}
        self.arguments.pop("device_mesh", None)
        # A script may freeze a model for a part of each step.
        self._flags = [(one, one.requires_grad) for one in ddp._module_parameters]
        self._parameters = set(map(id, ddp.parameters()))
        # How often gradients have been reduced, and whether a forward pass still waits for that.
        self.reductions, self.is_pending = 0, False
        self._ready_times = ddp.reducer.get_backward_stats()

    @property
    def ddp(self) -> Any:
        if (ddp := self._ddp()) is None:
            raise JobError("tune cannot change the buckets of a script that replaces its model.")
        return ddp

    @property
    def size_bytes(self) -> int:
        return sum(one.nbytes for one, is_trained in self._flags if is_trained)

    def update(self) -> None:
        """The reducer notes when each gradient is ready, in a backward pass that it reduces."""
        ready_times = self.ddp.reducer.get_backward_stats()
        if ready_times != self._ready_times:
            self._ready_times, self.is_pending = ready_times, False
            self.reductions += 1

    def after_forward(self) -> None:
        self.update()
        if torch.is_grad_enabled() and any(one.requires_grad for one, _ in self._flags):
            self.is_pending = True

    def checksum(self) -> list[Any]:
        """The ranks that must have equal parameters, and an exact sum of this rank's."""
        total: Any = 0
        for parameter in (one.detach() for one, is_trained in self._flags if is_trained):
            bits = parameter.reshape(-1).view(_INTEGERS.get(parameter.element_size(), torch.int32))
            total += int(bits.sum(dtype=torch.int64))
        return [dist.get_process_group_ranks(self.ddp.process_group), total]

    def check_can_change(self) -> None:
        ddp, states = self.ddp, [state for _, state in self.ddp._comm_hooks]
        for name in ("mixed_precision", "delay_all_reduce_named_params"):
            if self.arguments.get(name):
                raise JobError(f"tune cannot change the buckets of DDP with {name}.")
        is_built_in = ddp._get_ddp_logging_data().get("comm_hook") and not states
        if is_built_in or not all(
            one is None or isinstance(one, dist.ProcessGroup) for one in states
        ):
            reason = "its communication hook is built in, or keeps state for each bucket"
        elif ddp._join_config.enable:
            reason = "it uses Join, so its ranks may take different numbers of steps"
        elif set(map(id, ddp.parameters())) != self._parameters:
            reason = "its parameters have changed since DDP was constructed"
        elif any(one.requires_grad and not was_trained for one, was_trained in self._flags):
            reason = "it trains parameters that were frozen when DDP was constructed"
        elif ddp.gradient_as_bucket_view and _are_gradients_kept([one for one, _ in self._flags]):
            reason = "it keeps references to gradients, which are views of the present buckets"
        else:
            return
        raise JobError(f"tune cannot change the buckets of this script: {reason}.")

    def reconstruct(self, changes: dict[str, Any]) -> None:
        """The script keeps its reference to the wrapper, and the wrapper its hooks and its mode."""
        ddp = self.ddp
        arguments: dict[str, Any] = self.arguments | {"static_graph": ddp.static_graph}
        if changes:
            arguments.pop("bucket_cap_mb_list", None)
        if "init_sync" in _PARAMETERS.parameters:
            arguments["init_sync"] = False
        names = *vars(torch.nn.Module()), *_KEPT
        kept = {name: value for name, value in vars(ddp).items() if name in names}
        comm_hooks, flags = ddp._comm_hooks, [(one, one.requires_grad) for one, _ in self._flags]
        ddp._remove_autograd_hooks()
        # Frees the old buckets before the new ones are allocated.
        del ddp.reducer, ddp.logger
        _set_flags(self._flags)
        # The script has had these warnings already. It may also step under no_grad.
        with warnings.catch_warnings(), torch.enable_grad():
            warnings.simplefilter("ignore")
            _construct(ddp, **arguments | changes)
        _set_flags(flags)
        vars(ddp).update(kept)
        for hook, state in comm_hooks:
            ddp.register_comm_hook(state, hook)
        self._ready_times = ddp.reducer.get_backward_stats()


def _are_gradients_kept(parameters: list[torch.nn.Parameter]) -> bool:
    """Whether anything but the parameters refers to their gradients, or to views of those."""

    def references(parameter: torch.Tensor) -> int:
        return sys.getrefcount(parameter.grad)

    # Garbage can refer to gradients too, and many scripts turn its collection off.
    gc.collect()
    plain = torch.zeros(1, requires_grad=True)
    plain.grad = torch.zeros(1)
    parameters = [one for one in parameters if one.grad is not None]
    if any(references(one) > references(plain) for one in parameters):
        return True
    gradients = {id(one.grad): one.grad for one in parameters}
    buckets = {one.untyped_storage().data_ptr() for one in gradients.values() if one is not None}
    others = (one for one in gc.get_objects() if type(one) is torch.Tensor)
    views = [
        one
        for one in others
        if id(one) not in gradients
        and torch._C._has_storage(one)
        and one.untyped_storage().data_ptr() in buckets
    ]
    # torch keeps objects for tensors that only it uses. No Python container refers to those.
    return bool(views) and any(
        one is not views for one in gc.get_referrers(*views) if type(one) in (list, dict)
    )


def _set_flags(flags: list[tuple[torch.nn.Parameter, bool]]) -> None:
    for parameter, flag in flags:
        parameter.requires_grad_(flag)


def watch() -> None:
    kind: Any = DistributedDataParallel
    finish_forward = kind._post_forward

    @functools.wraps(finish_forward)
    def post_forward(self: DistributedDataParallel, output: Any) -> Any:
        if wrapper := _wrappers.get(self):
            wrapper.after_forward()
        return finish_forward(self, output)

    @functools.wraps(_construct)
    def construct(self: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        _construct(self, *args, **kwargs)
        _, *given = _PARAMETERS.bind(self, *args, **kwargs).arguments.items()
        if hasattr(self, "reducer"):
            _wrappers[self] = Wrapper(self, dict(given))
        # Only now, because this imports the compiler, which a launcher does not need.
        kind._post_forward = torch.compiler.disable(post_forward)

    kind.__init__ = construct


def existing() -> list[Wrapper]:
    return list(_wrappers.values())
