"""The built-in models' shapes, known without building them."""

from __future__ import annotations

from dataclasses import dataclass

IMAGE_PIXELS = 224
IMAGE_CLASSES = 1000
PRECISIONS = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Transformer:
    layers: int
    width: int
    heads: int
    vocabulary: int
    positions: int
    cpu_batch: int
    cpu_seq: int
    gpu_batch: int
    gpu_seq: int

    @property
    def params(self) -> int:
        block = 12 * self.width**2 + 13 * self.width
        return self.layers * block + (2 * self.vocabulary + self.positions + 2) * self.width

    def activation_bytes(self, seq: int | None) -> int:
        # A block keeps about 16 values a channel; the loss holds the logits four times over.
        return 4 * (seq or 0) * (18 * self.layers * self.width + 4 * self.vocabulary)

    def step_flop(self, seq: int | None) -> float:
        return 6.0 * self.params * (seq or 0)


@dataclass(frozen=True)
class ImageModel:
    params: int
    image_activation_bytes: int
    image_flop: float
    cpu_batch: int
    gpu_batch: int

    def activation_bytes(self, seq: int | None) -> int:
        return self.image_activation_bytes

    def step_flop(self, seq: int | None) -> float:
        return self.image_flop


MODELS: dict[str, Transformer | ImageModel] = {
    "60m": Transformer(16, 512, 8, 8192, 2048, cpu_batch=1, cpu_seq=128, gpu_batch=8, gpu_seq=1024),
    "resnet152": ImageModel(60_192_808, 220_000_000, 69e9, cpu_batch=1, gpu_batch=32),
    "resnet50": ImageModel(25_557_032, 110_000_000, 25e9, cpu_batch=2, gpu_batch=64),
    "alexnet": ImageModel(61_100_840, 8_000_000, 4.3e9, cpu_batch=8, gpu_batch=128),
    "tiny": Transformer(2, 64, 4, 256, 2048, cpu_batch=1, cpu_seq=128, gpu_batch=1, gpu_seq=128),
}
