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
    # How much of a causal mask's imbalance between context-parallel ranks remains.
    cp_imbalance: float = 0.0
    # Whether selective recomputation repeats every second matrix product, and not the attention.
    recomputes_products: bool = False
    # Whether SwiGLU is not fused, and so keeps its gate's activation too.
    keeps_all: bool = False
    # Whether it has no dropout, and overlaps gradient communication with the backward pass.
    is_current: bool = True


MEGATRON_2021 = Framework(
    "megatron-2021",
    "Megatron-LM of 2021",
    "Megatron-LM on A100s",
    0.15,
    ("a100",),
    is_current=False,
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
    "NeMo on H100s",
    0.1,
    ("h100",),
    traffic=0.632,
    logit_bytes=6.0,
    attention_speed=1.51,
    cast_bytes=3.42,
    tp_hidden=0.8,
    overlaps_tp=True,
)
# No published run is at hand, so its kernels are taken to be those of eager PyTorch.
MEGATRON = Framework(
    "megatron",
    "a Megatron-style trainer in eager PyTorch",
    "other frameworks",
    max(LLM_FOUNDRY.error, TORCHTITAN.error, NEMO.error),
    (),
    traffic=TORCHTITAN_EAGER.traffic,
    keeps_all=True,
)
FRAMEWORKS = {
    one.name: one
    for one in (NEMO, MEGATRON, TORCHTITAN, TORCHTITAN_EAGER, LLM_FOUNDRY, MEGATRON_2021)
}
