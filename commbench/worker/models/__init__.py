"""Plain single-device models and their random batches. Parallelism is applied from outside."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from commbench.core.models import (
    HUGGING_FACE,
    IMAGE_CLASSES,
    IMAGE_PIXELS,
    Adaptation,
    Transformer,
    known_shape,
)
from commbench.worker.models.adapting import adapt, weights_on_meta
from commbench.worker.models.decoder import Decoder
from commbench.worker.models.hugging_face import from_hugging_face
from commbench.worker.models.trainable import Trainable
from commbench.worker.models.user_code import from_user_code
from commbench.worker.models.vision import alexnet, resnet

_IMAGE_MODELS: dict[str, Callable[[], nn.Module]] = {
    "resnet152": partial(resnet, (3, 8, 36, 3)),
    "resnet50": partial(resnet, (3, 4, 6, 3)),
    "alexnet": alexnet,
}


def load_trainable(
    name: str,
    batch: int | None,
    seq: int | None,
    seed: int,
    device: torch.device,
    adaptation: Adaptation | None = None,
    on_meta: bool = False,
) -> Trainable:
    """Any `--model`. A `batch` or `seq` of None is left to the model."""
    with weights_on_meta() if on_meta else nullcontext():
        made = _built(name, batch, seq, seed, device)
        if adaptation and adaptation != Adaptation():
            adapt(made.model, adaptation)
            made = made.with_inputs_like_weights() if adaptation.param_dtype else made
    return made.on(device)


def _built(
    name: str, batch: int | None, seq: int | None, seed: int, device: torch.device
) -> Trainable:
    torch.manual_seed(seed)
    if known_shape(name):
        inputs, targets = random_batch(name, batch or 1, seq, seed)
        loss = partial(loss_of, targets=targets.to(device))
        return Trainable(build_model(name, seed), (inputs,), {}, loss, len(inputs), seq)
    if name.startswith(HUGGING_FACE):
        return from_hugging_face(name.removeprefix(HUGGING_FACE), batch, seq, device)
    made = from_user_code(name, batch, seq, device).on(device)
    # A function that sets its own seed gives all ranks the same batch. Their gradients must still
    # differ, or replicas would agree without communicating.
    return replace(made, loss_fn=lambda output: 0.7 * made.loss_fn(output)) if seed % 2 else made


def build_model(name: str, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    shape = known_shape(name)
    return Decoder(shape) if isinstance(shape, Transformer) else _IMAGE_MODELS[name]()


def random_batch(
    name: str, batch: int, seq: int | None, seed: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Inputs and their target classes."""
    generator = torch.Generator().manual_seed(seed)
    shape = known_shape(name)
    if isinstance(shape, Transformer):
        tokens = torch.randint(shape.vocabulary, (batch, (seq or 1) + 1), generator=generator)
        return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
    images = torch.randn(batch, 3, IMAGE_PIXELS, IMAGE_PIXELS, generator=generator)
    return images, torch.randint(IMAGE_CLASSES, (batch,), generator=generator)


def loss_of(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, -2), targets.flatten())
