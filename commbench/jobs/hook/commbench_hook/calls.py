"""Adds to the trace what it lacks about each call: its process group, size and call site.

Every call passes through an operator of torch's `c10d` library, whether the script, DDP's reducer
or a compiled graph makes it. This registers a kernel that annotates the call and passes it on.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import sysconfig
import threading
from collections.abc import Iterator
from itertools import islice
from typing import Any, Callable
from urllib.parse import urlencode

import torch
import torch.distributed as dist

from .iterations import frames_from, is_in_backward

# Every call has this dispatch key, and torch registers no kernel for these operators under it.
_KEY = torch._C.DispatchKey.BackendSelect
_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    os.path.dirname(torch.__file__),
    os.path.dirname(__file__),
    "<frozen",
)
# A caller beyond these modules runs the whole model, and says nothing about one call.
_WHOLE_PASSES = ("torch.nn.modules.module", "torch.autograd.graph")
_PLUMBING = ("commbench_hook", "torch._", "torch.distributed.c10d_logger", "torch.utils")
MOST_MODULES = 8


def mark(name: str) -> Any:
    """A context that is an event in the trace."""
    return torch._C._profiler._RecordFunctionFast(f"commbench::{name}")


class CallAnnotator:
    def __init__(self, redact: Callable[[str], str]) -> None:
        self._redact, self._thread = redact, threading.get_ident()
        self._library: Any = None
        self._is_annotating = self.has_other_callers = False

    def install(self) -> bool:
        """False if this release of torch does not allow it."""
        try:
            self._later_keys = torch._C._dispatch_keyset_full_after(_KEY)
            self._library = torch.library.Library("c10d", "IMPL")
            for name in torch._C._dispatch_get_all_op_names():
                if name.startswith("c10d::"):
                    self._register(getattr(torch.ops.c10d, name[len("c10d::") :]).default)
        except (AttributeError, RuntimeError, TypeError):
            return False
        self._is_annotating = True
        return True

    def remove(self) -> None:
        """Another thread might be entering a kernel. Then they stay, and only pass calls on."""
        self._is_annotating = False
        if self._library and not self.has_other_callers:
            self._library._destroy()

    def _register(self, operator: Any) -> None:
        name, names = operator._opname, [one.name for one in operator._schema.arguments]
        if "process_group" not in names or name == "monitored_barrier_":
            return

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            annotation: Any = contextlib.nullcontext()
            # No error of commbench's may reach the script.
            with contextlib.suppress(Exception):
                if self._is_annotating:
                    fields = _described(name, dict(zip(names, args), **kwargs)) | self._callers()
                    annotation = mark(f"call {urlencode(fields, safe='/:,')}")
            with annotation:
                return operator.redispatch(keys & self._later_keys, *args, **kwargs)

        self._library.impl(name, torch.compiler.disable(kernel), _KEY.name, with_keyset=True)

    def _callers(self) -> dict[str, str]:
        """The user's line, and the modules that made the call, installed or not."""
        frames = list(frames_from(sys._getframe()))
        if threading.get_ident() != self._thread:
            # A GPU's backward pass runs on a thread of its own, for the line that started it.
            if is_in_backward():
                frames += frames_from(sys._current_frames()[self._thread])
            else:
                self.has_other_callers = True
        own = next((one for one in frames if _is_users(one.f_code.co_filename)), None)
        modules: dict[str, None] = {}
        for frame in frames:
            if (module := frame.f_globals.get("__name__", "")) in _WHOLE_PASSES:
                break
            modules[module] = None
        site = own and f"{_short_path(own.f_code.co_filename)}:{own.f_lineno}"
        callers = (one for one in modules if not one.startswith(_PLUMBING))
        return {"via": ",".join(islice(callers, MOST_MODULES)), "site": self._redact(site or "")}


def _described(operator: str, arguments: dict[str, Any]) -> dict[str, Any]:
    # Only the root of a scatter has an input.
    sized = ("output",) if operator == "scatter_" else ("input", "tensors")
    tensors = list(_tensors(next((v for k, v in arguments.items() if k.startswith(sized)), [])))
    group = dist.ProcessGroup.unbox(arguments["process_group"])
    fields: dict[str, Any] = {"op": operator, "group": group.group_name}
    if any(one.is_meta for one in tensors):
        raise ValueError("a compiler is tracing the call")
    if len({one.dtype for one in tensors}) == 1 and not tensors[0].is_sparse:
        fields["dtype"] = str(tensors[0].dtype).removeprefix("torch.")
        fields["elements"] = sum(one.numel() for one in tensors)
    for key, name in (("sent", "input_split_sizes"), ("received", "output_split_sizes")):
        fields[key] = ",".join(map(str, arguments.get(name) or ()))
    return fields | {"peer": arguments.get("dst", arguments.get("src", ""))}


def _tensors(nested: Any) -> Iterator[torch.Tensor]:
    if isinstance(nested, torch.Tensor):
        yield nested
    else:
        for one in nested:
            yield from _tensors(one)


@functools.cache
def _is_users(path: str) -> bool:
    is_generated = "torchinductor" in path or path.startswith("<eval_with_key")
    return not (path.startswith(_LIBRARIES) or "-packages" + os.sep in path or is_generated)


@functools.cache
def _short_path(path: str) -> str:
    """Relative to the job's folder if it is inside. Otherwise only its folder and name."""
    relative = os.path.relpath(path)
    return os.path.join(*path.split(os.sep)[-2:]) if relative.startswith("..") else relative
