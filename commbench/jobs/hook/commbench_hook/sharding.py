"""Changes those settings of the script's FSDP2 modules that leave its parameters identical."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

KEEP, PREFETCH = "reshard_after_forward=False", "forward prefetch"


def sharded_states() -> list[Any]:
    """The state of each module that `fully_shard` was applied to."""
    registry = sys.modules.get("torch.distributed._composable_state")
    modules = list(registry._module_state_mapping) if registry else []
    states = (one._get_fsdp_state() for one in modules if hasattr(one, "_get_fsdp_state"))
    return list(dict.fromkeys(states))


def _groups_of(state: Any) -> list[Any]:
    several = getattr(state, "_fsdp_param_groups", None)
    return list(several if several is not None else filter(None, [state._fsdp_param_group]))


def _size_bytes(group: Any) -> int:
    """Of its parameters while they are gathered."""
    return sum(
        one._orig_size.numel() * (one.param_dtype or one.sharded_param.dtype).itemsize
        for one in group.fsdp_params
    )


class ShardedModel:
    def __init__(self) -> None:
        self._states = {group: state for state in sharded_states() for group in _groups_of(state)}
        # The groups that a training step runs, in the order of their first forward pass.
        self._order: dict[Any, None] = {}

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Learns the order from a step."""
        with self._deciding_resharding(()):
            yield

    @property
    def _resharded(self) -> list[Any]:
        """A frozen layer may have no backward pass, which would free it."""
        trained = (
            g for g in self._order if any(p.sharded_param.requires_grad for p in g.fsdp_params)
        )
        return [group for group in trained if group._reshard_after_forward]

    @property
    def _layers(self) -> list[Any]:
        states = dict.fromkeys(self._states[group] for group in self._order)
        return [state for state in states if not state._is_root]

    def extra_bytes(self) -> dict[str, int]:
        """For each change that would make a difference, the memory that it needs."""
        found = {KEEP: sum(map(_size_bytes, self._resharded))} if self._resharded else {}
        has_prefetch = any(state._states_to_forward_prefetch for state in self._states.values())
        if len(self._layers) > 1 and not has_prefetch:
            found[PREFETCH] = 2 * max(map(_size_bytes, self._order))
        return found

    @contextlib.contextmanager
    def changed(self, changes: Collection[str]) -> Iterator[None]:
        """Restores the script's own settings afterward."""
        layers = self._layers if PREFETCH in changes else []
        with self._deciding_resharding(self._resharded if KEEP in changes else ()):
            try:
                for layer, following in zip(layers, layers[1:]):
                    layer._states_to_forward_prefetch = [following]
                yield
            finally:
                for layer in layers:
                    layer._states_to_forward_prefetch = []

    @contextlib.contextmanager
    def _deciding_resharding(self, kept: Collection[Any]) -> Iterator[None]:
        """Only a forward pass that records gradients keeps its parameters."""
        left_gathered: dict[Any, None] = {}

        def resharding(group: Any) -> Any:
            def reshard() -> None:
                is_training = group._training_state.name == "FORWARD" and torch.is_grad_enabled()
                if is_training:
                    self._order.setdefault(group)
                if is_training and group in kept:
                    left_gathered[group] = None
                else:
                    type(group).reshard(group)

            return torch.compiler.disable(reshard)

        def free(*_: Any) -> None:
            """After a forward pass with no backward pass, gathered parameters would go stale."""
            while left_gathered:
                group = left_gathered.popitem()[0]
                if group._training_state.name == "IDLE" and group.reshard_after_backward:
                    type(group).reshard(group)

        hook = register_optimizer_step_pre_hook(torch.compiler.disable(free))
        try:
            for group in self._states:
                group.reshard = resharding(group)
            yield
        finally:
            hook.remove()
            for group in self._states:
                vars(group).pop("reshard", None)
            free()
