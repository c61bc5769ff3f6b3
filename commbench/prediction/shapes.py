"""The shape of a decoder: from flags, a well-known name or a Hugging Face config.json."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from commbench.core.errors import UsageError, choose
from commbench.core.files import decode, user_path
from commbench.core.models import HUGGING_FACE
from commbench.core.units import MIB

GELU, SWIGLU = "gelu", "swiglu"


@dataclass(frozen=True)
class Family:
    """What the models of one `model_type` have besides their matrices."""

    mlp: str = SWIGLU
    is_tied: bool = False
    # A layer's norms, and the vectors that each has: a weight, and in a LayerNorm a bias too.
    norms: int = 2
    norm_vectors: int = 1
    has_head_norms: bool = False
    # Which of "qkv", "output" and "mlp" have biases.
    biases: frozenset[str] = frozenset()
    has_position_table: bool = False
    # The keys of config.json that turn its biases on or off.
    bias_keys: tuple[str, ...] = ()
    # What transformers takes if config.json lacks these.
    kv_heads: int | None = None
    head_dim: int | None = None


_ALL_BIASES = frozenset({"qkv", "output", "mlp"})
_BIASES_OF_KEY = {"attention_bias": {"qkv", "output"}, "mlp_bias": {"mlp"}}
_ATTENTION_KEY, _BOTH_KEYS = ("attention_bias",), tuple(_BIASES_OF_KEY)
_GEMMA = Family(is_tied=True, bias_keys=_ATTENTION_KEY, kv_heads=16, head_dim=256)
FAMILIES = {
    "llama": Family(bias_keys=_BOTH_KEYS),
    "mistral": Family(kv_heads=8),
    "granite": Family(bias_keys=_BOTH_KEYS),
    "phi3": Family(),
    "smollm3": Family(is_tied=True, bias_keys=_BOTH_KEYS, kv_heads=4),
    "qwen2": Family(biases=frozenset({"qkv"}), kv_heads=32),
    "qwen3": Family(has_head_norms=True, bias_keys=_ATTENTION_KEY, kv_heads=32, head_dim=128),
    "gemma": _GEMMA,
    "gemma2": replace(_GEMMA, norms=4, kv_heads=4),
    "gemma3_text": replace(_GEMMA, norms=4, has_head_norms=True, kv_heads=4),
    "gpt2": Family(GELU, True, norm_vectors=2, biases=_ALL_BIASES, has_position_table=True),
    "gpt_neox": Family(GELU, norm_vectors=2, biases=_ALL_BIASES, bias_keys=_ATTENTION_KEY),
}
# For a shape that is given by flags.
FAMILY_OF_MLP = {GELU: FAMILIES["gpt2"], SWIGLU: FAMILIES["llama"]}


@dataclass(frozen=True)
class Model:
    name: str
    family: Family
    # Values for the flags that are not given.
    options: dict[str, Any]
    positions: int | None = None
    sliding_window: int | None = None


def _named(name: str, family: str, positions: int, *sizes: int, **more: Any) -> Model:
    keys = "layers", "hidden", "heads", "kv_heads", "ffn", "vocab"
    return Model(name, FAMILIES[family], dict(zip(keys, sizes, strict=True)) | more, positions)


MODELS = {
    model.name: model
    for model in (
        _named("llama2-7b", "llama", 4096, 32, 4096, 32, 32, 11008, 32000),
        _named("llama2-13b", "llama", 4096, 40, 5120, 40, 40, 13824, 32000),
        _named("llama2-70b", "llama", 4096, 80, 8192, 64, 8, 28672, 32000),
        _named("llama3-1b", "llama", 131072, 16, 2048, 32, 8, 8192, 128256, tie_embeddings=True),
        _named("llama3-3b", "llama", 131072, 28, 3072, 24, 8, 8192, 128256, tie_embeddings=True),
        _named("llama3-8b", "llama", 131072, 32, 4096, 32, 8, 14336, 128256),
        _named("llama3-70b", "llama", 131072, 80, 8192, 64, 8, 28672, 128256),
        _named("llama3-405b", "llama", 131072, 126, 16384, 128, 8, 53248, 128256),
        _named("mistral-7b", "mistral", 32768, 32, 4096, 32, 8, 14336, 32000),
        _named("qwen2.5-7b", "qwen2", 131072, 28, 3584, 28, 4, 18944, 152064),
        _named("qwen2.5-72b", "qwen2", 131072, 80, 8192, 64, 8, 29568, 152064),
        _named("qwen3-8b", "qwen3", 40960, 36, 4096, 32, 8, 12288, 151936),
        _named("qwen3-32b", "qwen3", 40960, 64, 5120, 64, 8, 25600, 151936, head_dim=128),
        _named("gpt3-175b", "gpt2", 2048, 96, 12288, 96, 96, 49152, 50257),
    )
}
_ALIASES = {
    name.replace("llama3", spelling).replace("llama2", "llama-2"): name
    for name in MODELS
    for spelling in ("llama-3", "llama3.1", "llama-3.1", "llama3.2", "llama3.3")
}
# A flag's names in config.json.
_CONFIG_KEYS = {
    "layers": ("num_hidden_layers", "n_layer"),
    "hidden": ("hidden_size", "n_embd"),
    "heads": ("num_attention_heads", "n_head"),
    "vocab": ("vocab_size",),
    "ffn": ("intermediate_size", "n_inner"),
    "kv_heads": ("num_key_value_heads",),
    "head_dim": ("head_dim",),
    "positions": ("max_position_embeddings", "n_positions"),
    "sliding_window": ("sliding_window",),
}
_EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_BY_FLAGS = "Give its shape with --layers, --hidden, --heads, --kv-heads, --ffn, --mlp and --vocab."


def load_model(given: str | os.PathLike[str]) -> Model:
    name = str(given).strip()
    if name.lower().startswith(HUGGING_FACE):
        source = name[len(HUGGING_FACE) :]
        path = user_path(source)
        return _from_config(name, path if source and os.path.lexists(path) else _download(source))
    if name.lower() not in MODELS and os.path.lexists(path := user_path(name)):
        return _from_config(name, path)
    if name.endswith(".json"):
        raise UsageError(f"--model: there is no file {name}.")
    if name.lower().startswith("mixtral"):
        raise _experts_error(name)
    try:
        return MODELS[choose("--model", name, MODELS, _ALIASES)]
    except UsageError as error:
        raise UsageError(f"{error} It also takes hf:NAME, or a config.json.") from None


def _download(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise UsageError("--model hf:NAME needs: pip install 'commbench[hf]'") from None
    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:
        # Its errors for a missing, gated or unreachable model share no base class.
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(f"--model: cannot get the config of hf:{name}: {cause}") from None


def _experts_error(name: str) -> UsageError:
    return UsageError(
        f"--model: {name} is a mixture of experts. predict models only dense decoders, and knows "
        "nothing of expert parallelism."
    )


def _read_config(name: str, path: Path) -> dict[str, Any]:
    try:
        with (path / "config.json" if path.is_dir() else path).open("rb") as file:
            return msgspec.json.decode(decode(file.read(MIB)), type=dict[str, Any])
    except OSError as error:
        raise UsageError(f"--model: cannot read {error.filename}: {error.strerror}.") from None
    except (msgspec.MsgspecError, RecursionError) as error:
        raise UsageError(f"--model: {name} is not a config.json ({error}).") from None


def _from_config(name: str, path: Path) -> Model:
    config = _read_config(name, path)
    if any(config.get(key) not in (None, 0, 1) for key in _EXPERT_KEYS):
        raise _experts_error(name)
    if (family := FAMILIES.get(kind := str(config.get("model_type")))) is None:
        raise UsageError(
            f"--model: {name} has the model_type {kind}, and predict knows only "
            f"{', '.join(FAMILIES)}. {_BY_FLAGS}"
        )
    config = {"num_key_value_heads": family.kv_heads, "head_dim": family.head_dim} | config
    options: dict[str, Any] = {}
    for option, keys in _CONFIG_KEYS.items():
        if key := next((key for key in keys if config.get(key) is not None), None):
            if type(value := config[key]) is not int or not 0 < value <= 10**8:
                raise UsageError(f"--model: {name}: {key} must be a positive whole number.")
            options[option] = value
    needed = ["layers", "hidden", "heads", "vocab", *(["ffn"] if family.mlp == SWIGLU else [])]
    if missing := [_CONFIG_KEYS[option][0] for option in needed if option not in options]:
        raise UsageError(f"--model: {name} lacks {', '.join(missing)}.")
    for key in (key for key in family.bias_keys if key in config):
        switch = family.biases.union if config[key] else family.biases.difference
        family = replace(family, biases=switch(_BIASES_OF_KEY[key]))
    options["tie_embeddings"] = bool(config.get("tie_word_embeddings", family.is_tied))
    positions, window = options.pop("positions", None), options.pop("sliding_window", None)
    is_windowed = config.get("use_sliding_window", True)
    return Model(name, family, options, positions, window if is_windowed else None)


@dataclass(frozen=True)
class Shape:
    """The first fields have their flags' names."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: float
    ffn: int
    mlp: str
    vocab: int
    tie_embeddings: bool
    family: Family
    # The rows of a learned position embedding, or 0.
    position_rows: int
    has_final_norm: bool = True

    def __post_init__(self) -> None:
        if self.heads > self.hidden:
            raise UsageError(f"--heads {self.heads} is more than --hidden {self.hidden}.")
        if self.heads % self.kv_heads:
            raise UsageError(f"--kv-heads {self.kv_heads} does not divide {self.heads} heads.")

    @property
    def query_width(self) -> int:
        return round(self.heads * self.head_dim)

    @property
    def kv_width(self) -> int:
        return round(self.kv_heads * self.head_dim)

    @property
    def qkv_width(self) -> int:
        return self.query_width + 2 * self.kv_width

    @property
    def up_width(self) -> int:
        """SwiGLU has a gate beside its first matrix."""
        return self.ffn * (2 if self.mlp == SWIGLU else 1)

    @property
    def layer_weights(self) -> int:
        return self.hidden * (self.qkv_width + self.query_width + self.up_width + self.ffn)

    @property
    def layer_params(self) -> int:
        family, hidden = self.family, self.hidden
        biases = {"qkv": self.qkv_width, "output": hidden, "mlp": self.up_width + hidden}
        norms = family.norms * family.norm_vectors * hidden
        norms += 2 * round(self.head_dim) * family.has_head_norms
        return self.layer_weights + norms + sum(biases[name] for name in family.biases)

    @property
    def params(self) -> int:
        rows = self.vocab * (1 if self.tie_embeddings else 2) + self.position_rows
        rows += self.family.norm_vectors * self.has_final_norm
        return self.layers * self.layer_params + rows * self.hidden
