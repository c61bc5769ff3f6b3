"""Which environment variables are recorded, compared between ranks, or left to commbench."""

import hashlib
import os
import re
from collections.abc import Mapping
from functools import cache

from commbench.core.device import GPU_VARIABLES, VISIBLE_GPUS
from commbench.core.errors import UsageError
from commbench.core.text import encodable

# Results get shared, so only variables that affect performance are recorded.
RECORDED = re.compile(
    r"(NCCL|RCCL|TORCH_NCCL|GLOO|TORCH_GLOO)_\w+|(OMP|MKL)_NUM_THREADS|TORCH_DISTRIBUTED_DEBUG"
    r"|OMPI_MCA_(btl|coll|pml|mtl)\w*|I_MPI_(ADJUST_\w+|FABRICS)|(UCX|FI)_\w+|XLA_FLAGS"
    rf"|{'|'.join(GPU_VARIABLES)}"
)
# A suite's variables keep their values too if they are these libraries', or if they hide nothing.
_OF_LIBRARIES = re.compile(r"(TORCH|TORCHINDUCTOR|PYTORCH|CUBLAS|CUDNN|OMP|KMP|MKL|MALLOC)_\w+")
_NO_SECRET = re.compile("(?i)[0-9]{0,3}|true|false|on|off|hidden:[0-9a-f]{6}")
# InfiniBand's PKEY is a partition's number.
SECRET = re.compile("(?i)(?<!_P)KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH")
# These are expected to differ between ranks. torchrun sets the last one itself.
_PER_RANK = re.compile(
    rf"{'|'.join(VISIBLE_GPUS)}|GLOO_SOCKET_IFNAME|NCCL_HOSTID|\w+_FILE"
    "|TORCH_NCCL_ASYNC_ERROR_HANDLING"
)
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
# Keeps NCCL from sending through the network card of another GPU.
OWN_NIC_ONLY = {"NCCL_P2P_PXN_LEVEL": "0"}
# What a plan may set in the ranks without the user's asking.
PLANNED_VARIABLES = OWN_NIC_ONLY


def recordable(variables: Mapping[str, str]) -> dict[str, str]:
    """Without those named like secrets. Of the rest, only known variables keep their values."""
    return {
        name: encodable(value) if _is_public(name, value) else _digest(name, value)
        for name, value in sorted(variables.items())
        if not SECRET.search(name)
    }


def _is_public(name: str, value: str) -> bool:
    is_known = RECORDED.fullmatch(name) or _OF_LIBRARIES.fullmatch(name)
    return bool((is_known and "@" not in value) or _NO_SECRET.fullmatch(value))


@cache
def _digest(name: str, value: str) -> str:
    """Equal on any machine, for `compare`. Slow to compute, and too short to identify a value."""
    key = hashlib.scrypt(os.fsencode(value), salt=os.fsencode(name), n=2**14, r=8, p=1, dklen=3)
    return f"hidden:{key.hex()}"


def performance_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return recordable({name: text for name, text in variables.items() if RECORDED.fullmatch(name)})


def comparable_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not _PER_RANK.fullmatch(name)}


def check_suite_variables(variables: Mapping[str, str], local: bool) -> None:
    """Rejects variables that the plan depends on, or that would move a local run off loopback."""
    for name in variables:
        if name in THREAD_VARIABLES:
            raise UsageError(f"env.{name}: the key threads sets this.")
        if name in VISIBLE_GPUS:
            raise UsageError(f"env.{name}: set this in the shell, since it decides the ranks.")
        if local and name.endswith("_SOCKET_IFNAME"):
            raise UsageError(f"env.{name}: local ranks always use loopback; this needs a launcher.")


def env_name(env: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={text}" if text else f"{name} unset" for name, text in env.items())
