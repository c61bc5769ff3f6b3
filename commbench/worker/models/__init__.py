"""Plain single-device models and their random batches. Parallelism is applied from outside."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from commbench.spec.models import IMAGE_CLASSES, IMAGE_PIXELS, MODELS, Transformer
from commbench.worker.models.alexnet import alexnet
from commbench.worker.models.decoder import Decoder
from commbench.worker.models.resnet import resnet

_IMAGE_MODELS: dict[str, Callable[[], nn.Module]] = {
    "resnet152": partial(resnet, (3, 8, 36, 3)),
    "resnet50": partial(resnet, (3, 4, 6, 3)),
    "alexnet": alexnet,
}


def build_model(name: str, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    shape = MODELS[name]
    return Decoder(shape) if isinstance(shape, Transformer) else _IMAGE_MODELS[name]()


def random_batch(
    name: str, batch: int, seq: int | None, seed: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Inputs and their target classes."""
    generator = torch.Generator().manual_seed(seed)
    shape = MODELS[name]
    if isinstance(shape, Transformer):
        tokens = torch.randint(shape.vocabulary, (batch, (seq or 1) + 1), generator=generator)
        return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
    images = torch.randn(batch, 3, IMAGE_PIXELS, IMAGE_PIXELS, generator=generator)
    return images, torch.randint(IMAGE_CLASSES, (batch,), generator=generator)


def loss_of(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, -2), targets.flatten())
