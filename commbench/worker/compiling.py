"""Applies torch.compile, and measures how long it takes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch._dynamo
from torch import nn


def compile_apart(module: nn.Module) -> None:
    """Under DDP the compiler splits the graph at the buckets, but caches it without their size.

    A backend of its own keeps this module from reusing the graphs of another wrapper.
    """
    inductor = torch._TorchCompileInductorWrapper(None, None, False)

    def backend(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Any:
        return inductor(graph, inputs)

    compile_module(module, backend)


def compile_module(module: nn.Module, backend: object = "inductor") -> None:
    # Past this limit, the compiler would fall back to eager mode.
    torch._dynamo.config.cache_size_limit = torch._dynamo.config.accumulated_cache_size_limit = 4096
    module.compile(backend=backend, dynamic=False)


def compilation_clock(is_compiled: bool) -> Callable[[], float | None]:
    """Gives the seconds that are spent compiling from now on, in both passes."""
    if not is_compiled:
        return lambda: None
    spent = torch._dynamo.utils.calculate_time_spent
    before_s = spent()["total_wall_time"]
    return lambda: float(spent()["total_wall_time"] - before_s)


def eager(is_compiled: bool) -> AbstractContextManager[Any]:
    """For a step that is observed with hooks, which the compiler would trace."""
    return torch.compiler.set_stance("force_eager") if is_compiled else nullcontext()
