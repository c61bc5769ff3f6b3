"""The peak memory of a step's live tensors. The allocator's cache is not counted."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def peak_bytes(step: Callable[[], object], device: torch.device) -> int:
    """For a step in steady state. Tensors that it never uses do not count."""
    watcher = _Watcher(device)
    with watcher:
        step()
    return watcher.peak_bytes()


class _Watcher(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device_type = device.type
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        # The total size of the storages seen so far, after each operation.
        self._totals = [0]
        # The storages that existed before the step, and when each was first seen.
        self._older: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = (
            weakref.WeakKeyDictionary()
        )

    def __torch_dispatch__(
        self, operator: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(kind not in (torch.Tensor, FakeTensor) for kind in types):
            # A DTensor lowers this to operations on plain tensors, which are dispatched here again.
            # It first runs each new operation on fake tensors, which use no memory.
            return NotImplemented
        for storage in self._new_in((args, kwargs)):
            self._older[storage] = len(self._totals)
        result = operator(*args, **(kwargs or {}))
        # FSDP resizes storages without dispatching an operation, so sizes are read again at each
        # new storage, and at each operation that writes to a list of outputs.
        if self._new_in(result) or (kwargs and "out" in kwargs):
            self._totals.append(sum(map(torch.UntypedStorage.nbytes, self._storages)))
        return result

    def peak_bytes(self) -> int:
        totals = np.array(self._totals)
        for storage, met_at in self._older.items():
            totals[:met_at] += storage.nbytes()
        return int(totals.max())

    def _new_in(self, values: Any) -> list[torch.UntypedStorage]:
        new = []
        for value in tree_leaves(values):
            if isinstance(value, torch.Tensor) and value.device.type == self._device_type:
                with torch._C.DisableTorchFunctionSubclass():
                    parts = (value._values(), value._indices()) if value.is_sparse else (value,)
                for storage in (part.untyped_storage() for part in parts if _is_plain(part)):
                    if storage not in self._storages:
                        self._storages.add(storage)
                        new.append(storage)
        return new


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
