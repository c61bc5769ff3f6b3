"""What --param-dtype and --lora do to a model, and building one without its weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from commbench.core.errors import UsageError
from commbench.core.models import AUTO_DTYPE, Adaptation


def adapt(model: nn.Module, how: Adaptation) -> None:
    if how.param_dtype:
        dtype = _configured_dtype(model) if how.param_dtype == AUTO_DTYPE else how.param_dtype
        # As in from_pretrained, buffers keep their type: rotary frequencies need 32 bits.
        buffers = [] if hasattr(model, "config") else model.buffers()
        for tensor in (*model.parameters(), *buffers) if dtype else ():
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(getattr(torch, str(dtype)))
    if how.lora:
        _add_adapters(model, how.lora)


def _configured_dtype(model: nn.Module) -> str | None:
    dtype = getattr(getattr(model, "config", None), "dtype", None)
    return str(dtype).removeprefix("torch.") if dtype else None


def _add_adapters(model: nn.Module, rank: int) -> None:
    try:
        from peft import LoraConfig, inject_adapter_in_model
    except ImportError:
        raise UsageError("--lora needs the hf extra: pip install peft") from None
    # With peft's zeros, half of the first gradients would be zero, and the check would miss them.
    config = LoraConfig(
        r=rank, lora_alpha=rank, target_modules="all-linear", init_lora_weights=False
    )
    try:
        inject_adapter_in_model(config, model)
    except ValueError:
        raise UsageError("--lora found no linear layer to adapt.") from None
    # get_peft_model does this too.
    for weight in (one for one in model.parameters() if one.requires_grad):
        weight.data = weight.data.float()


@contextmanager
def weights_on_meta() -> Iterator[None]:
    """Parameters take no memory. Buffers stay real, because only their module can compute them."""

    def to_meta(module: nn.Module, name: str, weight: nn.Parameter) -> nn.Parameter:
        return weight if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield
