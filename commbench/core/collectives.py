"""The table of collectives, data types and reductions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Collective:
    help: str
    bus_factor: Callable[[int], float]
    reduces: bool = False
    rooted: bool = False
    # The message is cut into a part for each rank, so sizes must divide by the rank count.
    sharded: bool = False
    # What it needs beside the full buffer: nothing, room for one rank's part, or as much again.
    second_buffer: Literal["none", "part", "full"] = "none"


BARRIER, PAIRS = "barrier", "pairs"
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
        second_buffer="part",
    ),
    "reduce-scatter": Collective(
        "Time reduce-scatter: each rank gets its share of the reduction. A size is the input's.",
        lambda ranks: (ranks - 1) / ranks,
        reduces=True,
        sharded=True,
        second_buffer="part",
    ),
    "reduce": Collective(
        "Time reduce: the root gets the reduction of all ranks' buffers.",
        lambda ranks: 1.0,
        reduces=True,
        rooted=True,
    ),
    "alltoall": Collective(
        "Time all-to-all: every rank sends each rank a part of its buffer. A size is one rank's.",
        lambda ranks: (ranks - 1) / ranks,
        sharded=True,
        second_buffer="full",
    ),
    "sendrecv": Collective(
        "Time send and receive: every rank sends its buffer to the next, in a ring.",
        lambda ranks: 1.0,
        second_buffer="full",
    ),
    BARRIER: Collective("Time a barrier: every rank waits for all.", lambda ranks: 0.0),
    PAIRS: Collective(
        "Time latency and bandwidth between every two hosts, or ranks, to find a bad link.",
        lambda ranks: 1.0,
        second_buffer="full",
    ),
}
# Each rank sends to the next in its group.
EXCHANGES = ("sendrecv", PAIRS)
# With those that only imported results have.
KNOWN_COLLECTIVES = COLLECTIVES | dict.fromkeys(
    ("gather", "scatter"),
    Collective("", lambda ranks: (ranks - 1) / ranks, rooted=True, sharded=True),
)

# Each has a program with this name and _perf.
NCCL_TESTS_NAMES = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reduce-scatter": "reduce_scatter",
    **{name: name for name in ("broadcast", "reduce", "alltoall", "sendrecv", "gather", "scatter")},
}
PEER_SPELLINGS = {
    "all_reduce": "allreduce",
    "all-reduce": "allreduce",
    "bcast": "broadcast",
    "all_gather": "allgather",
    "all-gather": "allgather",
    "reducescatter": "reduce-scatter",
    "reduce_scatter": "reduce-scatter",
    "all_to_all": "alltoall",
    "all-to-all": "alltoall",
    "send_recv": "sendrecv",
    "send-recv": "sendrecv",
    **{f"{name}_step": f"{name}-step" for name in ("ddp", "fsdp", "3d", "ps", "embedding")},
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
