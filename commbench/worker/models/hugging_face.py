"""A Hugging Face model, built from its config with random weights. No weights are fetched."""

from typing import Any

import torch
from torch import nn

from commbench.core.errors import UsageError, check_range
from commbench.core.models import IMAGE_PIXELS
from commbench.worker.device import device_of
from commbench.worker.models.trainable import Trainable, own_loss

CPU_BATCH, CPU_SEQ = 1, 128
GPU_BATCH, GPU_SEQ = 8, 512
_PREDICTS_TOKENS = ("LMHeadModel", "ForCausalLM", "ForMaskedLM", "ForConditionalGeneration")


def from_hugging_face(
    name: str, batch: int | None, seq: int | None, device: torch.device
) -> Trainable:
    model = _build(name)
    on_cpu = not device_of(device).is_gpu
    batch = batch or (CPU_BATCH if on_cpu else GPU_BATCH)
    config: Any = model.config
    if model.main_input_name == "input_ids":
        most = getattr(config, "max_position_embeddings", None) or 10**6
        check_range("--seq", seq, 1, most)
        seq = seq or min(CPU_SEQ if on_cpu else GPU_SEQ, most)
        return Trainable(model, (), _tokens(model, batch, seq), own_loss, batch, seq)
    if model.main_input_name != "pixel_values" or hasattr(config, "decoder"):
        raise UsageError(
            f"commbench generates random tokens or images, and {type(model).__name__} needs other "
            "inputs. Build it in a function of your own, and pass file.py:build."
        )
    if seq is not None:
        raise UsageError("--seq does not apply to a model that takes images.")
    size = getattr(config, "image_size", IMAGE_PIXELS)
    pixels = (size, size) if isinstance(size, int) else size
    inputs = {"pixel_values": torch.randn(batch, getattr(config, "num_channels", 3), *pixels)}
    if type(model).__name__.endswith("ForImageClassification"):
        inputs["labels"] = torch.randint(config.num_labels, (batch,))
    return Trainable(model, (), inputs, own_loss, batch, None)


def _build(name: str) -> nn.Module:
    try:
        import transformers
    except ImportError:
        raise UsageError("it needs the hf extra: pip install transformers") from None
    read = transformers.AutoConfig.from_pretrained
    try:
        try:
            # The ranks find what the first build fetched, and need no network.
            config = read(name, local_files_only=True, trust_remote_code=False)
        except (OSError, ValueError):
            config = read(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split("\n\n")[0].split())
        raise UsageError(f"cannot read its config. {cause}") from None
    config.use_cache = False
    architecture = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    model: nn.Module = (architecture or transformers.AutoModel.from_config)(config)
    return model.train()


def _tokens(model: Any, batch: int, seq: int) -> dict[str, torch.Tensor]:
    config, kind = model.config, type(model).__name__
    tokens = torch.randint(config.get_text_config().vocab_size, (batch, seq))
    if config.is_encoder_decoder and isinstance(getattr(config, "eos_token_id", None), int):
        # Their classifiers read the hidden state at the single EOS token.
        tokens[tokens == config.eos_token_id] = 0
        tokens[:, -1] = config.eos_token_id
    inputs = {"input_ids": tokens}
    if kind.endswith(_PREDICTS_TOKENS):
        inputs["labels"] = tokens
    elif config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    return inputs
