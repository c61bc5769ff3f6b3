"""The table of collectives, data types and reductions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Collective:
    help: str
    bus_factor: Callable[[int], float]
    reduces: bool = False
    rooted: bool = False
    # One side holds a rank's share of the message, so sizes must divide by the rank count.
    sharded: bool = False


COLLECTIVES = {
    "allreduce": Collective(
        "Time all-reduce: every rank gets the reduction of all ranks' buffers.",
        lambda ranks: 2 * (ranks - 1) / ranks,
        reduces=True,
    ),
    "broadcast": Collective(
        "Time broadcast: every rank gets the root's buffer.",
        lambda ranks: 1.0,
        rooted=True,
    ),
    "allgather": Collective(
        "Time all-gather: every rank gets all ranks' shares. A size is the output's.",
        lambda ranks: (ranks - 1) / ranks,
        sharded=True,
    ),
    "reduce-scatter": Collective(
        "Time reduce-scatter: each rank gets its share of the reduction. A size is the input's.",
        lambda ranks: (ranks - 1) / ranks,
        reduces=True,
        sharded=True,
    ),
}

PEER_SPELLINGS = {
    "all_reduce": "allreduce",
    "all-reduce": "allreduce",
    "bcast": "broadcast",
    "all_gather": "allgather",
    "all-gather": "allgather",
    "reducescatter": "reduce-scatter",
    "reduce_scatter": "reduce-scatter",
    "ddp_step": "ddp-step",
}


@dataclass(frozen=True)
class DataType:
    size_bytes: int
    # Every whole number up to this one is held exactly.
    exact_limit: int
    floating: bool


DTYPES = {
    "float32": DataType(4, 2**24, True),
    "float64": DataType(8, 2**53, True),
    "float16": DataType(2, 2**11, True),
    "bfloat16": DataType(2, 2**8, True),
    "int8": DataType(1, 2**7 - 1, False),
    "uint8": DataType(1, 2**8 - 1, False),
    "int32": DataType(4, 2**31 - 1, False),
    "int64": DataType(8, 2**63 - 1, False),
}

DTYPE_SPELLINGS = {
    "fp32": "float32",
    "float": "float32",
    "fp64": "float64",
    "double": "float64",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
}

OPS = ("sum", "prod", "min", "max", "avg")
MODES = ("isolated", "back-to-back")
