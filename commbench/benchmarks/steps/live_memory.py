"""The most bytes that a step's tensors hold at once. What an allocator keeps is not counted."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def peak_bytes(step: Callable[[], object], device: torch.device) -> int:
    """Of a step that leaves as much behind as it found. Tensors that it never uses are left out,
    so other cases' models do not count.
    """
    watcher = _Watcher(device)
    with watcher:
        step()
    return watcher.peak_bytes()


class _Watcher(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device_type = device.type
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        # The bytes of the storages met so far, after each operation.
        self._totals = [0]
        # The storages that were there before the step, and when each was first met.
        self._older: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = (
            weakref.WeakKeyDictionary()
        )

    def __torch_dispatch__(
        self, operator: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(kind not in (torch.Tensor, FakeTensor) for kind in types):
            # A DTensor turns this into operations on plain tensors, which come back here.
            # It tries each new one on fake tensors first, and those hold no memory.
            return NotImplemented
        for storage in self._new_in((args, kwargs)):
            self._older[storage] = len(self._totals)
        result = operator(*args, **(kwargs or {}))
        # FSDP resizes storages, which is no operation, so sizes are asked anew: at each new
        # storage, and at each operation that writes into a list of outputs.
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
