"""What describes a collective operation, and the data types and reductions that it can use."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

OPS = ("sum", "prod", "min", "max", "avg")


@dataclass(frozen=True, eq=False)
class Collective:
    name: str
    help: str
    # Bus bandwidth over algorithm bandwidth, for a number of ranks.
    bus_factor: Callable[[int], float]
    aliases: tuple[str, ...] = ()
    reduces: bool = False
    rooted: bool = False
    root_receives: bool = False
    # The message has a shard for each rank, so sizes must be divisible by the number of ranks.
    sharded: bool = False
    # What it needs besides the full buffer: nothing, room for one shard, or a second full buffer.
    second_buffer: Literal["none", "part", "full"] = "none"
    # Whether the libraries take a single buffer for both sending and receiving.
    single_buffer: bool = False
    # Whether torch takes the full buffer as a list of shards, on the root alone.
    lists_shards: bool = False
    # Whether it is made of sends and receives.
    point_to_point: bool = False
    has_ring: bool = False
    # Whether Gloo's own algorithm passes the data around a ring.
    is_ring_on_gloo: bool = False
    # Its function in torch.distributed, newest name first, because the older ones warn.
    torch: tuple[str, ...] = ()
    # Its method in mpi4py, its function in jax.lax for each reduction, and its nccl-tests program.
    mpi: str | None = None
    xla: Mapping[str | None, str] = field(default_factory=dict)
    nccl_tests: str | None = None


@dataclass(frozen=True)
class DataType:
    size_bytes: int
    # Every integer up to this one is represented exactly.
    exact_limit: int
    floating: bool
    # Set where PyTorch's name is not ours.
    torch_name: str | None = None


DTYPES = {
    "float32": DataType(4, 2**24, True),
    "float64": DataType(8, 2**53, True),
    "float16": DataType(2, 2**11, True),
    "bfloat16": DataType(2, 2**8, True),
    "f8e4m3": DataType(1, 2**4, True, "float8_e4m3fn"),
    "f8e5m2": DataType(1, 2**3, True, "float8_e5m2"),
    "int8": DataType(1, 2**7 - 1, False),
    "uint8": DataType(1, 2**8 - 1, False),
    "int32": DataType(4, 2**31 - 1, False),
    "int64": DataType(8, 2**63 - 1, False),
}
FLOAT8_TYPES = {name: one.torch_name for name, one in DTYPES.items() if one.torch_name}

DTYPE_ALIASES = {
    "fp32": "float32",
    "float": "float32",
    "fp64": "float64",
    "double": "float64",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp8": "f8e4m3",
    **{str(torch_name): name for name, torch_name in FLOAT8_TYPES.items()},
}
