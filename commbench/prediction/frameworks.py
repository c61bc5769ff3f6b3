"""What differs between training frameworks. docs/predicting.md explains each constant."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Framework:
    name: str
    title: str
    # The runs that it was compared with, and the error that nine in ten of them stayed within.
    evidence: str
    error: float
    # The clusters that those ran on.
    clusters: tuple[str, ...]
    # The bytes that its norms, activations and residual sums move, relative to Megatron's of 2021.
    traffic: float = 1.0
    # Bytes held for each logit.
    logit_bytes: float = 10.0
    # Reserved memory over what tensors need.
    reserved: float = 1.0
    gradient_bytes: int = 2
    # Its attention's speed, relative to FlashAttention-2's.
    attention_speed: float = 1.0
    # Bytes moved for each value that is scaled and cast to FP8.
    cast_bytes: float = 6.0
    # The fraction of tensor-parallel communication that --tp-overlap hides.
    tp_hidden: float = 0.5
    overlaps_tp: bool = False
    overlaps_sends: bool = False
    # How much of a causal mask's imbalance between context-parallel ranks remains.
    cp_imbalance: float = 0.0
    # Whether selective recomputation repeats every second matrix product, and not the attention.
    recomputes_products: bool = False
    # Whether SwiGLU is not fused, and so keeps its gate's activation too.
    keeps_all: bool = False
    # Whether it sums the gradients of 16-bit products in 32 bits.
    accumulates_in_float32: bool = False
    # Whether it keeps the inputs of FP8 products in FP8.
    keeps_fp8: bool = False
    # Bytes per hidden value for the masks of two dropouts.
    mask_bytes: int = 0
    # Whether gradients are sent during the backward pass. ZeRO-2 and ZeRO-3 then mean FSDP.
    overlaps_gradients: bool = True
    # How many pipeline stages can give a layer's place to the embedding or the output layer.
    spare_layers: int = 2
    # Whether it has tensor, pipeline and context parallelism, Llama's MLP, and which ZeRO stages.
    splits_model: bool = True
    has_swiglu: bool = True
    zero_stages: tuple[int, ...] = (0, 1, 2, 3)
    # Its defaults.
    has_flash: bool = True
    zero: int = 1
    recompute: str = "none"
    # The most GPUs in the runs that it was compared with.
    most_gpus: int = 2048


MEGATRON_2021 = Framework(
    "megatron-2021",
    "Megatron-LM of 2021",
    "Megatron-LM on A100s",
    0.15,
    ("a100",),
    mask_bytes=2,
    overlaps_gradients=False,
    spare_layers=0,
    has_flash=False,
    zero=0,
    recompute="full",
    most_gpus=3072,
)
LLM_FOUNDRY = Framework(
    "llm-foundry",
    "LLM Foundry of 2023, whose attention is slower than FlashAttention-2",
    "LLM Foundry on A100s and H100s",
    0.09,
    ("a100", "h100"),
    traffic=1.5,
    logit_bytes=4.0,
    attention_speed=0.54,
    cast_bytes=5.79,
    splits_model=False,
    has_swiglu=False,
)
TORCHTITAN = Framework(
    "torchtitan",
    "torchtitan with torch.compile",
    "torchtitan on H100s",
    0.16,
    ("h100", "h200"),
    traffic=1.12,
    # In 16 bits, then in 32 bits with their softmax and their gradient.
    logit_bytes=14.0,
    reserved=1.08,
    gradient_bytes=4,
    cast_bytes=6.35,
    tp_hidden=0.308,
    cp_imbalance=0.59,
    recomputes_products=True,
    zero_stages=(0, 2, 3),
)
TORCHTITAN_EAGER = replace(
    TORCHTITAN,
    name="torchtitan-eager",
    title="torchtitan without torch.compile",
    traffic=2.43,
    keeps_all=True,
)
NEMO = Framework(
    "nemo",
    "NeMo with Transformer Engine",
    "NeMo and Megatron Core",
    0.12,
    ("h100", "b200", "gb200", "gb300"),
    traffic=0.632,
    logit_bytes=6.0,
    attention_speed=1.51,
    cast_bytes=3.42,
    tp_hidden=0.8,
    overlaps_tp=True,
    overlaps_sends=True,
    accumulates_in_float32=True,
    keeps_fp8=True,
    most_gpus=6144,
)
# Its kernels are taken to be those of eager PyTorch.
MEGATRON = Framework(
    "megatron",
    "a Megatron-style trainer in eager PyTorch",
    "Megatron-LM on B200s",
    0.16,
    ("b200",),
    traffic=TORCHTITAN_EAGER.traffic,
    keeps_all=True,
    accumulates_in_float32=True,
)
FRAMEWORKS = {
    one.name: one
    for one in (NEMO, MEGATRON, TORCHTITAN, TORCHTITAN_EAGER, LLM_FOUNDRY, MEGATRON_2021)
}
