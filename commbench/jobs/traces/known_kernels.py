"""What the name of a kernel says: that it communicates, that it only computes, or nothing."""

import re
from dataclasses import dataclass
from functools import lru_cache

from commbench.jobs.record import UNKNOWN, Role, UnknownKernel

# The first that occurs in a name counts.
_OPERATIONS = {
    "barrier": "barrier",
    "allreduce": "allreduce",
    "allgather": "allgather",
    "reducescatter": "reduce-scatter",
    "alltoall": "alltoall",
    "broadcast": "broadcast",
    **{name: name for name in ("reduce", "gather", "scatter")},
    **dict.fromkeys(("send", "recv"), "sendrecv"),
}
COLLECTIVE_WORD = "all_?reduce|all_?gather|reduce_?scatter|all_?to_?all"


@dataclass(frozen=True)
class KnownKernel:
    # Searched in the kernel's name, without its arguments and in any case.
    pattern: str
    library: str
    # None if the kernel's own name tells it.
    operation: str | None = None
    role: Role | None = None

    def matches(self, name: str) -> bool:
        return re.search(self.pattern, short_name(name), re.IGNORECASE) is not None


NCCL = KnownKernel(r"^(?:nccl|rccl|msccl)\w*Kernel", "NCCL")
# The first that matches counts.
KNOWN_KERNELS = (
    NCCL,
    KnownKernel(
        r"(?:deep_?ep|dpsk::ep|hybrid_ep|pplx\w*|mori::moe|uccl)\b.*(?:dispatch|combine|notify)",
        "an expert-parallel library",
        "alltoall",
        "ep",
    ),
    KnownKernel(r"(?:deep_?ep|dpsk::ep)::.*barrier", "an expert-parallel library", "barrier", "ep"),
    KnownKernel(
        r"a2a.*(?:dispatch|combine)|moe_?all_?to_?all|^(?:dispatch|combine)Kernel$",
        "an MoE exchange",
        "alltoall",
        "ep",
    ),
    KnownKernel(
        r"cross_device_reduce|quick_?reduce|\bar_fusion", "a custom all-reduce", "allreduce", "tp"
    ),
    KnownKernel(r"userbuffers\w*_rs(?:_|$)", "Transformer Engine", "reduce-scatter", "tp"),
    KnownKernel(r"userbuffers\w*_ag(?:_|$)", "Transformer Engine", "allgather", "tp"),
    KnownKernel(r"userbuffers_(?:\w*sum|push|pull)", "Transformer Engine", UNKNOWN, "tp"),
    KnownKernel(r"nvshmem|rocshmem|barrier_on_stream_kernel", "NVSHMEM"),
    KnownKernel(r"symmetric_memory::.*(?:barrier|signal)", "symmetric memory", "barrier"),
    KnownKernel(r"mscclpp", "MSCCL++"),
    KnownKernel(r"^Memcpy PtoP", "a copy to another GPU", UNKNOWN),
    KnownKernel(COLLECTIVE_WORD, "a collective"),
)
# These only compute, even with a collective in their names, as after Inductor's fusion.
_COMPUTES = re.compile(
    r"^triton_(?:poi|red|per|tem|for|spl|unk)?_?(?:fused|\d|$)|^at::|cub::|rocprim::|thrust::|^Mem"
    r"|^(?:cudnn|cublas|nvjet|Cijk|sm\d+_|ampere_|volta_|turing_|flash(?!infer)|pytorch_flash|fmha)"
    r"|copy_(?:in|out)|dispatch_layout|^(?:gemm|sgemm|cutlass)(?!.*(?:scatter|gather))",
    re.IGNORECASE,
)
_SUGGESTS_COMMUNICATION = re.compile(
    "dispatch|combine|exchange|comm|p2p|peer|send|recv|barrier|signal|lamport|shot", re.IGNORECASE
)
_SUGGESTS_COMPUTE = re.compile(
    "gemm|mma|matmul|bmm|attention|attn|norm|conv|softmax|embedding|adam|quant|fprop|grad",
    re.IGNORECASE,
)
_ALSO_COMPUTES = re.compile("fus(?:ed|ion)|norm|gemm|matmul|quant", re.IGNORECASE)


@lru_cache(maxsize=2**14)
def short_name(name: str) -> str:
    """Without the return type, the template's arguments and the function's."""
    plain = name.replace("(anonymous namespace)::", "")[:4000]
    while (shorter := re.sub("<[^<>]*>", "", plain)) != plain:
        plain = shorter
    plain = re.sub(r"^(?:void|\S*::type) ", "", re.split(r"\s*[<(]", plain)[0])
    return plain[:200] or name[:200]


def suspicion(kernel: UnknownKernel) -> float:
    """From 1, the user should hear of it: at a fifth of the step, or less with a telling name."""
    if _SUGGESTS_COMMUNICATION.search(kernel.name):
        return kernel.share / 0.02
    return kernel.share / (2 if _SUGGESTS_COMPUTE.search(kernel.name) else 0.2)


def only_computes(name: str) -> bool:
    return _COMPUTES.search(short_name(name)) is not None and "PtoP" not in name


def also_computes(name: str) -> bool:
    return _ALSO_COMPUTES.search(short_name(name)) is not None


@lru_cache(maxsize=2**14)
def known_kernel(name: str) -> KnownKernel | None:
    known = (one for one in KNOWN_KERNELS if one.matches(name))
    return None if only_computes(name) else next(known, None)


@lru_cache(maxsize=2**14)
def operation_in(name: str) -> str:
    plain = name.lower().replace("_", "")
    return next((found for part, found in _OPERATIONS.items() if part in plain), UNKNOWN)
