"""Parses `--model`, and describes the built-in models without building them."""

import ast
import os
import re
from dataclasses import dataclass, field, replace

from commbench.core.errors import UsageError, check_range, choose
from commbench.core.files import user_path

IMAGE_PIXELS = 224
IMAGE_CLASSES = 1000
HUGGING_FACE, GPT = "hf:", "gpt:"
OTHER_FORMS = "file.py:build, package.module:build, hf:NAME or gpt:layers=12,hidden=768,heads=12"
AUTO_DTYPE = "auto"
BUILD_EXAMPLE = """A model's file needs a function like this one. docs/models.md says more.

    def build(batch=8):
        model = torch.nn.Linear(1024, 1024)
        return model, torch.randn(batch, 1024)
"""


@dataclass(frozen=True)
class Adaptation:
    """What is changed in a model once it is built."""

    param_dtype: str | None = None
    lora: int | None = None


@dataclass(frozen=True)
class Splitting:
    """Whether tensor and pipeline parallelism can split a model."""

    obstacle: str | None = None
    tp_obstacle: str | None = None
    # By name, the sizes that the tensor-parallel size must divide.
    tp_divides: dict[str, int] = field(default_factory=dict)
    vocabulary: int = 0


@dataclass(frozen=True)
class ModelProfile:
    """What planning needs to know of a model. Activations and time are rough, and per sample."""

    weight_bytes: int
    gradient_bytes: int
    dtype: str
    batch: int
    seq: int | None
    activation_bytes: int
    sample_s: float
    unused_tensors: int = 0
    # Why DDP's static graph cannot be used, if so.
    static_graph_obstacle: str | None = None
    notes: tuple[str, ...] = ()
    # Why FSDP cannot be used, if so.
    sharding_obstacle: str | None = None
    # The number and total size of the repeated layers, which FSDP gathers in groups.
    layers: int = 0
    layers_bytes: int = 0
    splitting: Splitting = Splitting()


def token_bytes(layers: int, width: int, vocabulary: int) -> int:
    """A block keeps about 16 values per channel; the loss keeps four copies of the logits."""
    return 4 * (18 * layers * width + 4 * vocabulary)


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
    def layers_params(self) -> int:
        return self.layers * (12 * self.width**2 + 13 * self.width)

    @property
    def params(self) -> int:
        return self.layers_params + (2 * self.vocabulary + self.positions + 2) * self.width

    def activation_bytes(self, seq: int | None) -> int:
        return (seq or 0) * token_bytes(self.layers, self.width, self.vocabulary)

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


_60M = Transformer(16, 512, 8, 8192, 2048, cpu_batch=1, cpu_seq=128, gpu_batch=8, gpu_seq=1024)
MODELS: dict[str, Transformer | ImageModel] = {
    "60m": _60M,
    "resnet152": ImageModel(60_192_808, 220_000_000, 69e9, cpu_batch=1, gpu_batch=32),
    "resnet50": ImageModel(25_557_032, 110_000_000, 25e9, cpu_batch=2, gpu_batch=64),
    "alexnet": ImageModel(61_100_840, 8_000_000, 4.3e9, cpu_batch=8, gpu_batch=128),
    "tiny": Transformer(2, 64, 4, 256, 2048, cpu_batch=1, cpu_seq=128, gpu_batch=1, gpu_seq=128),
}
_GPT_FIELDS = {
    "layers": "layers",
    "hidden": "width",
    "heads": "heads",
    "vocab": "vocabulary",
    "positions": "positions",
}


def model_name(given: str) -> str:
    """Normalizes `given`, and checks that its file exists if it names one."""
    name = model_spelling(given)
    source, _, function = name.rpartition(":")
    if source.endswith(".py") and not name.startswith(HUGGING_FACE):
        _check_file(source, function)
    return name


def _check_file(source: str, function: str) -> None:
    """Finds what it can without running the file, which would wait for torch."""
    if not os.path.isfile(path := user_path(source)):  # noqa: PTH113 (Path's version can raise)
        raise UsageError(f"--model: there is no file {source}.", BUILD_EXAMPLE)
    try:
        tree = ast.parse(path.read_bytes(), source)
    except SyntaxError as error:
        raise UsageError(f"--model: {source}, line {error.lineno}: {error.msg}.") from None
    except (OSError, ValueError, RecursionError):
        return  # Building it reports the cause.
    keys = "name", "asname", "id"
    names = {getattr(node, key, None) for node in ast.walk(tree) for key in keys}
    if not names & {function, "*", "__getattr__", "globals", "exec", "setattr"}:
        raise UsageError(f"--model: {source} has no function {function}.", BUILD_EXAMPLE)


def is_own_code(name: str) -> bool:
    """A user's function may do anything, such as load weights, so it cannot be built on meta."""
    return not name.startswith(HUGGING_FACE) and known_shape(name) is None


def model_spelling(given: str) -> str:
    """`given` in the spelling that results record. Runs none of the user's code."""
    text = given.strip()
    if text.lower().startswith(GPT):
        return GPT + ",".join(f"{key}={value}" for key, value in _gpt_settings(text).items())
    if text.lower().startswith(HUGGING_FACE):
        if not (name := text[len(HUGGING_FACE) :].strip()):
            raise UsageError("--model hf: needs a name, as in hf:distilbert/distilgpt2.")
        return HUGGING_FACE + name
    if text.endswith(".py"):
        text += ":build"
    source, colon, function = text.rpartition(":")
    if not colon:
        try:
            return choose("--model", text, MODELS)
        except UsageError as error:
            raise UsageError(f"{error} For your own, write {OTHER_FORMS}.", BUILD_EXAMPLE) from None
    is_file = source.endswith(".py")
    if not function.isidentifier() or not (
        is_file or all(map(str.isidentifier, source.split(".")))
    ):
        raise UsageError(f"--model: cannot read {given!r}. Write {OTHER_FORMS}.", BUILD_EXAMPLE)
    return text


def known_shape(name: str) -> Transformer | ImageModel | None:
    """None for a model that has to be built before anything is known of it."""
    if not name.startswith(GPT):
        return MODELS.get(name)
    shape = replace(_60M, **{_GPT_FIELDS[key]: value for key, value in _gpt_settings(name).items()})
    if shape.width % shape.heads:
        raise UsageError(f"--model: hidden={shape.width} is not divisible by heads={shape.heads}.")
    most = shape.positions
    return replace(shape, cpu_seq=min(shape.cpu_seq, most), gpu_seq=min(shape.gpu_seq, most))


def _gpt_settings(text: str) -> dict[str, int]:
    settings = {}
    for item in text[len(GPT) :].split(","):
        match = re.fullmatch(r"\s*(\w+)\s*=\s*([0-9]{1,18})\s*", item)
        if not match:
            raise UsageError(
                f"--model: {item!r} is not a setting with a whole number. "
                "Write gpt:layers=12,hidden=768,heads=12."
            )
        key = choose("--model gpt", match[1], _GPT_FIELDS)
        if key in settings:
            raise UsageError(f"--model: {key} is given twice.")
        settings[key] = int(match[2])
        check_range(f"--model: {key}", settings[key], 1, 10**4 if key == "layers" else 10**6)
    return {key: settings[key] for key in _GPT_FIELDS if key in settings}
