"""A model from the user's own `build` function, in a file or a module."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from commbench.core.errors import UsageError
from commbench.core.files import user_path
from commbench.core.model_function import passed_function
from commbench.worker.models.trainable import Trainable, own_loss, tensors_in


def from_user_code(
    name: str, batch: int | None, seq: int | None, device: torch.device
) -> Trainable:
    build = passed_function() or _find_function(name)
    accepted = inspect.signature(build).parameters
    offered = {"batch": batch, "seq": seq, "device": device}
    given = {key: value for key, value in offered.items() if key in accepted and value is not None}
    _check_call(build, "it may take only batch, seq and device, with defaults", **given)
    model, inputs, loss_fn = _unpack(build(**given))

    args, kwargs = _as_arguments(inputs)
    rows = next((len(tensor) for tensor in tensors_in((args, kwargs)) if tensor.ndim), 1)
    if "batch" not in accepted and batch not in (None, rows):
        raise UsageError(
            f"its inputs hold a batch of {rows}, not {batch}. For --batch and --global-batch, "
            "give the function a batch argument."
        )
    if "seq" not in accepted and seq is not None:
        raise UsageError("for --seq, give the function a seq argument.")
    stated = batch or _whole_default(accepted.get("batch"))
    lengths = [length for tensor in tensors_in((args, kwargs)) for length in tensor.shape]
    notes = []
    if stated is None:
        notes.append(
            f"Samples per second assume a batch of {rows}, the first input's first dimension. "
            "If that is not the batch, give the function a batch argument."
        )
    elif all(length % stated for length in lengths):
        notes.append(f"Samples per second assume a batch of {stated}, which fits no input's shape.")
    seq = seq or _whole_default(accepted.get("seq"))
    return Trainable(model, args, kwargs, loss_fn, stated or max(rows, 1), seq, tuple(notes))


def _find_function(name: str) -> Callable[..., Any]:
    source, _, attribute = name.rpartition(":")
    module = _import_file(user_path(source)) if source.endswith(".py") else _import_module(source)
    function: Callable[..., Any] | None = getattr(module, attribute, None)
    if not callable(function):
        raise UsageError(f"{source} has no function {attribute}.")
    return function


def _import_file(path: Path) -> ModuleType:
    path = path.resolve()
    # Modules next to it can be imported, as under `python file.py`.
    _search_in(path.parent)
    _search_in(Path.cwd(), first=False)
    # A file called random.py must not shadow the standard library's module.
    name = path.stem if path.stem not in sys.modules else f"_{path.stem}_model"
    loaded = sys.modules.get(name) or sys.modules.get(path.stem)
    if loaded and getattr(loaded, "__file__", None) == str(path):
        return loaded
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> ModuleType:
    _search_in(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        # A missing module that the user's code imports is reported with their traceback.
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(f"there is no module {error.name}, here or installed.") from None


def _search_in(folder: Path, first: bool = True) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0 if first else len(sys.path), str(folder))


def _unpack(built: Any) -> tuple[nn.Module, Any, Callable[[Any], torch.Tensor]]:
    if not isinstance(built, tuple | list) or len(built) not in (2, 3):
        found = f"{len(built)} values" if isinstance(built, tuple | list) else type(built).__name__
        raise UsageError(
            f"it must return (model, inputs) or (model, inputs, loss_fn), not {found}."
        )
    model, inputs, loss_fn = (*built, None)[:3]
    if not isinstance(model, nn.Module):
        raise UsageError(f"the model must be a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise UsageError("return the plain model; commbench wraps it in DistributedDataParallel.")
    if loss_fn is None:
        return model, inputs, own_loss
    advice = "loss_fn gets the output alone, as in lambda output: criterion(output, targets)"
    if not callable(loss_fn):
        raise UsageError(f"the third value is a {type(loss_fn).__name__}, but {advice}.")
    _check_call(loss_fn.forward if isinstance(loss_fn, nn.Module) else loss_fn, advice, None)
    return model, inputs, loss_fn


def _check_call(function: Callable[..., Any], advice: str, /, *args: Any, **kwargs: Any) -> None:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(f"{advice} ({error}).") from None
    except ValueError:
        pass  # PyTorch's built-in functions have no signature to check.


def _as_arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}


def _whole_default(parameter: inspect.Parameter | None) -> int | None:
    return parameter.default if parameter and isinstance(parameter.default, int) else None
